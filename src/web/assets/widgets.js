// The parts that several views have.

/** @import {Content} from './dom.js' */
/** @import {Resource, TaskCounts, WorkState} from './types.js' */
import { Away } from './api.js';
import { h } from './dom.js';
import { count } from './format.js';
import { amend, amended, jobAddress, nodeAddress, route } from './route.js';

/** @type {WorkState[]} */
export const WORK_STATES = ['succeeded', 'failed', 'cancelled', 'running', 'pending'];
/** @type {[Resource, string][]} */
export const RESOURCES = [['cpu', 'CPU'], ['memory', 'Memory'], ['gpu', 'GPU']];

/** @param {string} href @param {Content} text */
export const link = (href, text) => h('a', { href }, text);
/** @param {string | number} target */
export const jobLink = (target) => link(jobAddress(target), target);
/** @param {string} name */
export const nodeLink = (name) => link(nodeAddress(name), name);
/** @param {string} state */
export const badge = (state) => h('span.badge', { 'data-state': state }, state.replace('-', ' '));
/** @param {Content} text */
export const remark = (text) => h('p.remark', {}, text);
/** @param {Content[]} items @param {string} separator @returns {Content} */
export const joined = (items, separator) => items.map((item, at) => [at > 0 && separator, item]);
/** A length in CSS. @param {number} part of 1 */
export const share = (part) => `${(100 * Math.min(Math.max(part || 0, 0), 1)).toFixed(2)}%`;

/** @param {string} title @param {Content} controls @param {Content[]} body */
export function card(title, controls, ...body) {
  const heading = h('header', {}, h('h2', {}, title), h('div.controls', {}, controls));
  return h('section.card', { key: title, 'aria-label': title }, heading, body);
}

/** @template T @param {{data?: T, error?: Error}} feed @param {(data: T) => Content} view @returns {Content} */
export function loaded({ data, error }, view) {
  if (data !== undefined) return view(data);
  return error && !(error instanceof Away) ? h('p.fault', {}, error.message) : h('p.remark.loading', {}, 'Loading…');
}

/**
 * @param {string[]} headings one that starts with `>` is that of a column of numbers
 * @param {[key: string | number, ...cells: Content[]][]} rows
 */
export function table(headings, rows) {
  const align = headings.map((heading) => heading.startsWith('>') && 'number');
  const head = headings.map((heading, at) => h('th', { class: align[at], scope: 'col' }, heading.replace('>', '')));
  const body = rows.map(([key, ...cells]) => h('tr', { key }, cells.map((cell, at) => h('td', { class: align[at] }, cell))));
  return h('div.scroll', {}, h('table', {}, h('thead', {}, h('tr', {}, head)), h('tbody', {}, body)));
}

/** @param {[name: string, value: Content][]} all those without a value are left out */
export function facts(all) {
  const fact = (/** @type {[string, Content]} */ [name, value]) => h('div', { key: name }, h('dt', {}, name), h('dd', {}, value));
  return h('dl.facts', {}, all.filter(([, value]) => value || value === 0).map(fact));
}

/** @param {number} part of 1 */
export const meter = (part) => h('div.meter', {}, h('span', { style: { width: share(part) } }));

/** @param {TaskCounts} tasks */
export const total = (tasks) => WORK_STATES.reduce((sum, state) => sum + tasks[state], 0);

/** @param {TaskCounts} tasks */
export function progress(tasks) {
  const states = WORK_STATES.filter((state) => tasks[state] > 0);
  const parts = states.map((state) => h('span', { 'data-state': state, style: { width: share(tasks[state] / total(tasks)) } }));
  const words = states.map((state) => `${count(tasks[state])} ${state}`).join(', ') || 'no tasks';
  return h('div.progress', {}, h('div.meter', {}, parts), h('span', {}, words));
}

/**
 * Links that each set a key of the query.
 * @param {string} label
 * @param {string} key
 * @param {[value: string, text: string][]} options the first is the default
 * @param {string} [pageKey] a key that a choice clears
 */
export function choice(label, key, options, pageKey) {
  const current = chosen(key, options);
  const option = (/** @type {[string, string]} */ [value, text], /** @type {number} */ at) => {
    const href = amended({ [key]: at > 0 ? value : null, ...(pageKey && { [pageKey]: null }) });
    return h('a', { href, 'aria-current': value === current && 'true' }, text);
  };
  return h('div.choice', { key, role: 'group', 'aria-label': label }, options.map(option));
}

/** @template {string} T @param {string} key @param {[value: T, text: string][]} options */
export const chosen = (key, options) => (options.find(([value]) => value === route().query.get(key)) ?? options[0])[0];

/** A whole number from the query, or 0. @param {string} key */
export const position = (key) => Math.max(0, Number.parseInt(route().query.get(key) ?? '') || 0);

/** A field that sets a key of the query as it is typed in. @param {string} key @param {string} label */
export function filterField(key, label) {
  const oninput = (/** @type {{target: HTMLInputElement}} */ { target }) => amend({ [key]: target.value, from: null });
  const painted = (/** @type {HTMLInputElement} */ field) => {
    if (field !== document.activeElement) field.value = route().query.get(key) ?? '';
  };
  return h('input', { key, type: 'search', placeholder: label, 'aria-label': label, spellcheck: 'false', oninput, painted });
}

/** A field that leads to an address. @param {string} label @param {(text: string) => string} address */
export function goField(label, address) {
  const onkeydown = (/** @type {KeyboardEvent & {target: HTMLInputElement}} */ { key, target }) => {
    if (key === 'Enter' && target.value.trim()) [location.hash, target.value] = [address(target.value.trim()), ''];
  };
  return h('input', { key: label, type: 'search', placeholder: label, 'aria-label': label, spellcheck: 'false', onkeydown });
}

/** @param {string} text @param {[text: string, changes: Record<string, number | null> | false][]} steps */
export function pager(text, steps) {
  if (steps.every(([, changes]) => !changes)) return null;
  // A button that has become useless keeps the focus, which a disabled one would lose.
  const buttons = steps.map(([name, changes]) =>
    h('button', { 'aria-disabled': !changes && 'true', onclick: () => changes && (location.hash = amended(changes)) }, name));
  return h('div.pager', {}, h('span', {}, text), buttons);
}

/** For a list whose place is the query's `from`. @param {number} size of a page @param {number} all */
export function numberedPager(size, all) {
  const from = position('from');
  return pager(`${count(Math.min(from + 1, all))}–${count(Math.min(from + size, all))} of ${count(all)}`, [
    ['Previous', from > 0 && { from: Math.max(0, from - size) }],
    ['Next', from + size < all && { from: from + size }],
  ]);
}
