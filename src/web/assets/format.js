// Numbers, amounts and times in words.

const whole = new Intl.NumberFormat('en', { maximumFractionDigits: 0 });
const exact = new Intl.NumberFormat('en', { maximumFractionDigits: 3 });
const compact = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });
const timeOfDay = new Intl.DateTimeFormat(undefined, { timeStyle: 'medium', hourCycle: 'h23' });

/** How far the server's clock is ahead of the browser's, in milliseconds. */
let skew = 0;

/** @param {string} serverTime @param {number} browserTime */
export function setClock(serverTime, browserTime) {
  skew = Date.parse(serverTime) - browserTime;
}

export const now = () => Date.now() + skew;

/** @param {number} value */
export const count = (value) => whole.format(value);

/** @param {number} value */
export const brief = (value) => compact.format(value);

/** @param {number} value @param {string} noun */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? '' : 's'}`;

/** @param {number} value from 0 to 100 */
export const percent = (value) => `${Number(value.toFixed(value < 1 ? 2 : value < 10 ? 1 : 0))}%`;

/** @param {number} value */
export function bytes(value) {
  const power = Math.max(0, Math.min(5, Math.floor(Math.log2(value) / 10)));
  return `${Number((value / 1024 ** power).toFixed(1))} ${['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB'][power]}`;
}

/** @param {string} resource @param {number} value in the API's unit for it */
export function amount(resource, value) {
  if (resource === 'cpu' || resource === 'gpu') return exact.format(value / 1000);
  return resource === 'memory' || resource === 'disk' ? bytes(value) : count(value);
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))}ms`;
  if (seconds < 59.5) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))}s`;
  const all = Math.round(seconds);
  const parts = [all / 86_400, (all / 3600) % 24, (all / 60) % 60, all % 60].map(Math.floor);
  const first = parts.findIndex(Boolean);
  return [first, first + 1].filter((at) => parts[at]).map((at) => parts[at] + 'dhms'[at]).join(' ');
}

/** @param {string} start @param {string | null} [end] now, if there is none */
export const between = (start, end) => duration(((end ? Date.parse(end) : now()) - Date.parse(start)) / 1000);

/** @param {number} time */
export const clock = (time) => timeOfDay.format(time);

/** @param {string} time */
export const moment = (time) => new Date(time).toLocaleString(undefined, { dateStyle: 'medium', timeStyle: 'medium', hourCycle: 'h23' });
