// The queue tree, with what each queue is due, uses and wants.

/** @import {Content} from './dom.js' */
/** @import {Queue, Scene} from './types.js' */
import { h, repaint } from './dom.js';
import { watch } from './feeds.js';
import { amount, count, percent } from './format.js';
import { queueAddress } from './route.js';
import { badge, card, filterField, link, loaded, numberedPager, position, remark, share, table } from './widgets.js';

const QUEUES_PER_PAGE = 200;
const HEADINGS = ['Queue', 'Part of the cell', '>Use', '>Fair share', '>Demand', '>Guarantee', '>Limit', '>Weight', '>Jobs', '>Running', '>Pending', 'Scheduler'];

/** The parents whose children are hidden. @type {Set<string>} */
const folded = new Set();

/** Each parent before its children. By name, `a-b` would come between `a` and `a.b`. @param {string} text @returns {Queue[]} */
function parse(text) {
  const keyed = /** @type {Queue[]} */ (JSON.parse(text)).map((queue) => ({ key: queue.name.replaceAll('.', ' '), queue }));
  return keyed.sort((a, b) => (a.key < b.key ? -1 : 1)).map(({ queue }) => queue);
}

/** @param {string} name @returns {boolean} */
function isHidden(name) {
  const parent = name.slice(0, Math.max(name.lastIndexOf('.'), 0));
  return parent !== '' && (folded.has(parent) || isHidden(parent));
}

/** @param {number | null} part in percent @param {Record<string, number> | undefined} amounts @param {number} usual */
function bound(part, amounts, usual) {
  if (part !== null) return part === usual ? '–' : percent(part);
  return Object.entries(amounts ?? {}).map(([resource, value]) => `${amount(resource, value)} ${resource}`).join(', ');
}

/** @param {Queue} queue @param {boolean} isInTree */
function branch({ name, scheduler, stopped }, isInTree) {
  const parts = isInTree ? name.split('.') : [name];
  const onclick = () => {
    if (!folded.delete(name)) folded.add(name);
    repaint();
  };
  const label = scheduler === null
    ? h('button.fold', { 'aria-expanded': String(!folded.has(name)), onclick }, parts.at(-1))
    : link(queueAddress(name), parts.at(-1));
  return h('div.branch', { style: { '--depth': parts.length - 1 } }, label, stopped && badge('stopped'));
}

/** @param {Queue} queue */
const gauge = (queue) =>
  h('div.gauge', { 'aria-hidden': 'true' },
    h('span.demand', { style: { width: share(queue.demand_percent / 100) } }),
    h('span.beyond', { style: { width: share(1 - (queue.limit_percent ?? 100) / 100) } }),
    h('span.used', { style: { width: share(queue.used_percent / 100) } }),
    queue.fair_share_percent > 0 && h('span.due', { style: { left: share(queue.fair_share_percent / 100) } }));

/** @param {Queue[]} queues @param {string} matching @returns {Content} */
function tree(queues, matching) {
  const shown = queues.filter(({ name }) => (matching ? name.includes(matching) : folded.size === 0 || !isHidden(name)));
  if (shown.length === 0) return remark('No queue matches.');
  const key = { used: 'use', demand: 'demand', due: 'fair share', beyond: 'beyond the limit' };
  return [
    table(HEADINGS, shown.slice(position('from'), position('from') + QUEUES_PER_PAGE).map((queue) => [
      queue.name,
      branch(queue, !matching),
      gauge(queue),
      ...[queue.used_percent, queue.fair_share_percent, queue.demand_percent].map(percent),
      bound(queue.guarantee_percent, queue.guarantee, 0),
      bound(queue.limit_percent, queue.limit, 100),
      queue.weight,
      ...[queue.jobs, queue.running, queue.pending].map(count),
      queue.scheduler,
    ])),
    numberedPager(QUEUES_PER_PAGE, shown.length),
    h('ul.legend', {}, Object.entries(key).map(([kind, words]) => h('li', {}, h('span.swatch', { class: kind }), words))),
  ];
}

/** @param {Scene} scene */
export const queuesView = ({ query }) => [
  h('h1.unseen', {}, 'Queues'),
  card('Queues', filterField('matching', 'Name'), loaded(watch('queues', {}, { parse }), (queues) => tree(queues, query.get('matching') ?? ''))),
];
