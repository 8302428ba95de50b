// Lines over time, from the samples that the server keeps.

/** @import {Sample} from './types.js' */
import { h, repaint } from './dom.js';
import { watch } from './feeds.js';
import { clock } from './format.js';
import { choice, chosen, remark, share } from './widgets.js';

/** @typedef {{name: string, colour: number, values: (number | null)[]}} Series */

const COLOURS = 8;
/** @type {[string, string][]} */
const PERIODS = [['5m', '5 min'], ['15m', '15 min'], ['1h', '1 hour']];

/** Where the pointer is across a plot, from 0 to 1. All plots follow it. @type {number | undefined} */
let pointer;

export const period = () => chosen('since', PERIODS);
export const periodChoice = () => choice('Period', 'since', PERIODS);
/** @returns {{data?: Sample[], error?: Error}} */
export const watchActivity = () => watch('activity', { since: period() });

/** @param {number} colour */
const ink = (colour) => ({ '--ink': `var(--series-${colour % COLOURS})` });
/** @param {number} colour */
export const swatch = (colour) => h('span.swatch', { style: ink(colour) });

/** A round number that is at least this large, and whose half is round too. @param {number} value */
function ceiling(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * ([1, 2, 4, 6, 8].find((factor) => factor * magnitude >= value) ?? 10);
}

/**
 * @param {string} title
 * @param {Sample[]} samples
 * @param {Series[]} all each with a value for each sample
 * @param {(value: number) => string} show
 * @param {number} leastTop the axis goes at least this high
 */
export function plot(title, samples, all, show, leastTop) {
  const caption = h('figcaption', {}, title);
  if (samples.length < 2) return h('figure.plot', { key: title }, caption, remark('The first samples are being taken.'));
  const times = samples.map((sample) => Date.parse(sample.time));
  const [start, end] = [times[0], times[times.length - 1]];
  const across = times.map((time) => (time - start) / (end - start));
  const top = ceiling(Math.max(leastTop, ...all.map(({ values }) => Math.max(...values.map(Number)))));
  const distances = across.map((x) => Math.abs(x - (pointer ?? 1)));
  const read = distances.indexOf(Math.min(...distances));
  const line = (/** @type {Series} */ { name, colour, values }) => {
    const step = (/** @type {number | null} */ value, /** @type {number} */ at) => {
      // A step of no length, so that a lone value shows as a dot.
      return value === null ? '' : `${values[at - 1] == null ? 'M' : 'L'}${across[at].toFixed(4)} ${(1 - value / top).toFixed(4)}h0`;
    };
    return h('path', { key: name, d: values.map(step).join(''), style: ink(colour) });
  };
  const point = (/** @type {PointerEvent & {currentTarget: Element}} */ event) => {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    pointer = event.type === 'pointerleave' ? undefined : (event.clientX - left) / width;
    repaint();
  };
  return h('figure.plot', { key: title }, caption,
    h('div.y-axis', { 'aria-hidden': 'true' }, [top, top / 2, 0].map((value) => h('span', {}, show(value)))),
    h('div.area', { onpointermove: point, onpointerleave: point },
      h('svg', { viewBox: '0 0 1 1', preserveAspectRatio: 'none', role: 'img', 'aria-label': title },
        [0, 0.5, 1].map((y) => h('line', { x2: 1, y1: y, y2: y })), all.map(line)),
      pointer !== undefined && h('span.cursor', { style: { left: share(across[read]) } })),
    h('div.x-axis', {}, h('span', {}, clock(start)), pointer !== undefined && h('b', {}, clock(times[read])), h('span', {}, clock(end))),
    h('ul.legend', {}, all.map(({ name, colour, values }) => {
      const value = values[read];
      return h('li', { key: name }, swatch(colour), name, ' ', h('b', {}, value === null ? '–' : show(value)));
    })));
}
