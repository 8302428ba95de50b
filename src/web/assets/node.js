// One node, beside the map: what it has, what runs on it, and what can be done to it.

/** @import {NodeDetail, Scene} from './types.js' */
import { actionButton } from './actions.js';
import { path } from './api.js';
import { h } from './dom.js';
import { watch } from './feeds.js';
import { amount, between, count } from './format.js';
import { amended } from './route.js';
import { RESOURCES, badge, card, facts, jobLink, loaded, meter, remark, table } from './widgets.js';

/** @param {NodeDetail} node */
function actions({ name, state }) {
  const object = `node ${name}`;
  return [
    state === 'ready' && actionButton({ verb: 'Cordon', object, path: path`nodes/${name}/cordon`, done: `No new work goes to ${name}.` }),
    state !== 'ready' && actionButton({ verb: 'Resume', object, path: path`nodes/${name}/resume`, done: `${name} may take work again.` }),
    actionButton({
      verb: 'Drain',
      object,
      path: path`nodes/${name}/drain`,
      done: `${name} is being drained.`,
      warning: 'It takes no new work, and its services move away. Its other tasks may finish.',
      force: 'Stop those too. They run again elsewhere, and spend no retry.',
    }),
  ];
}

/** @param {NodeDetail} node */
function uses({ capacity, used }) {
  const use = (/** @type {string} */ name, /** @type {string} */ resource, /** @type {number} */ taken, /** @type {number} */ all) =>
    all > 0 && h('div.use', { key: resource }, h('span', {}, name), h('span', {}, `${amount(resource, taken)} of ${amount(resource, all)}`), meter(taken / all));
  const taken = new Map(Object.entries(used.resources ?? {}));
  return [
    RESOURCES.map(([resource, name]) => use(name, resource, used[resource], capacity[resource])),
    Object.entries(capacity.resources ?? {}).map(([resource, all]) => use(resource, resource, taken.get(resource) ?? 0, all)),
  ];
}

/** @param {NodeDetail} node */
function tasks({ running, tasks }) {
  if (tasks === 0) return remark('No task runs here.');
  const rows = table(['Task', 'Job', '>For'], running.map(({ task, job_name, started }) =>
    [task, jobLink(task), h('span.clipped', {}, job_name), between(started)]));
  return h('div.short', { key: 'tasks' }, rows, tasks > running.length && remark(`and ${count(tasks - running.length)} more`));
}

/** @param {string} name @param {Scene} scene */
export function nodeCard(name, { cell, caller }) {
  /** @type {{data?: NodeDetail, error?: Error}} */
  const feed = watch(path`nodes/${name}`);
  const tags = (/** @type {string[]} */ all) => all.length > 0 && all.map((tag) => h('code.tag', {}, tag));
  return card(name, h('a.close', { href: amended({ node: null }), 'aria-label': 'Close' }, '×'),
    loaded(feed, (node) => [
      h('div.controls.spread', { key: 'state' }, badge(node.state), !cell.kubernetes && caller.role === 'admin' && actions(node)),
      node.set_aside && remark(`It is set aside: ${node.set_aside.detail}.`),
      uses(node),
      facts([
        ['Host', node.host !== name && node.host],
        ['Rack', node.rack],
        ['Load', node.load?.toFixed(2)],
        ['Labels', tags(Object.entries(node.labels).map(([key, value]) => `${key}=${value}`))],
        ['Taints', tags(node.taints)],
      ]),
      tasks(node),
    ]));
}
