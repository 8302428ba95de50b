// The first view: totals, the map of the nodes, and the last minutes.

/** @import {Content} from './dom.js' */
/** @import {Cell, NodeMap, Sample, Scene} from './types.js' */
import { h } from './dom.js';
import { watch } from './feeds.js';
import { amount, brief, count, counted, percent } from './format.js';
import { nodeMap } from './map.js';
import { nodeCard } from './node.js';
import { periodChoice, plot, watchActivity } from './plot.js';
import { amended } from './route.js';
import { RESOURCES, card, choice, chosen, filterField, loaded, meter, numberedPager, position, remark } from './widgets.js';

const NODES_PER_PAGE = 20_000;

/** @param {string} name @param {string} figure @param {Content[]} more */
const tile = (name, figure, ...more) => h('div.card.tile', { key: name }, h('h2', {}, name), h('strong', {}, figure), more);

/** @param {Cell} cell */
const resourcesOf = (cell) => RESOURCES.filter(([resource]) => resource !== 'gpu' || cell.capacity.gpu > 0);

/** @param {Cell} cell */
function tiles(cell) {
  const nodes = Object.values(cell.nodes).reduce((sum, nodes) => sum + nodes, 0);
  const unready = nodes - (cell.nodes.ready ?? 0);
  return h('div.tiles', {},
    tile('Nodes', count(nodes), h('p', {}, unready > 0 ? `${count(unready)} not ready` : nodes > 0 && 'all ready')),
    resourcesOf(cell).map(([resource, name]) => {
      const [used, capacity] = [cell.used[resource], cell.capacity[resource]];
      const part = capacity > 0 ? used / capacity : 0;
      return tile(name, percent(100 * part), h('p', {}, `${amount(resource, used)} of ${amount(resource, capacity)}`), meter(part));
    }),
    tile('Running tasks', count(cell.running), h('p', {}, counted(cell.jobs, 'unfinished job'))),
    tile('Pending tasks', count(cell.pending), h('p', {}, cell.pending > 0 ? 'wait to start' : 'nothing waits')));
}

/** Each state is a link that leaves only its nodes on the map. @param {Scene} scene */
function legend({ cell, query }) {
  const state = (/** @type {[string, number]} */ [state, nodes]) => {
    const isChosen = query.get('state') === state;
    const href = amended({ state: isChosen ? null : state, from: null });
    return h('a.badge', { key: state, href, 'data-state': state, 'aria-current': isChosen && 'true' }, `${count(nodes)} ${state.replace('-', ' ')}`);
  };
  const only = query.get('state');
  return h('div.map-legend', {},
    h('span.ramp', {}, 'idle', h('i'), 'full'), Object.entries({ ...(only && { [only]: 0 }), ...cell.nodes }).map(state));
}

/** @param {Scene} scene */
function mapCard(scene) {
  const { cell, query } = scene;
  /** @type {[import('./map.js').Shading, string][]} */
  const shadings = [['fullest', 'Fullest'], ...resourcesOf(cell)];
  const filter = { matching: query.get('matching'), state: query.get('state') };
  /** @type {{data?: NodeMap, error?: Error}} */
  const map = watch('cell/map', { ...filter, from: position('from'), limit: NODES_PER_PAGE });
  const nothing = () => {
    if (filter.matching || filter.state) return remark('No node matches.');
    return remark(cell.kubernetes ? 'The cluster has no nodes.' : ['No node has joined. Start one with ', h('code', {}, 'ohm agent'), '.']);
  };
  return card('Nodes', [filterField('matching', 'Name, rack or label'), choice('Shade by', 'shade', shadings)],
    loaded(map, (map) => [
      map.names.length > 0 ? nodeMap(map, chosen('shade', shadings), query.get('node')) : nothing(),
      numberedPager(NODES_PER_PAGE, map.total),
    ]),
    legend(scene));
}

/** @param {Cell} cell @param {Sample[]} samples */
function plots(cell, samples) {
  const series = (/** @type {[import('./types.js').Resource | 'running' | 'pending', string]} */ [key, name], /** @type {number} */ colour) =>
    ({ name, colour, values: samples.map((sample) => sample[key]) });
  return h('div.plots', {},
    plot('Share of the cell given to tasks', samples, resourcesOf(cell).map(series), percent, 100),
    plot('Tasks', samples, [series(['running', 'Running'], 0), series(['pending', 'Pending'], 1)], brief, 2));
}

/** @param {Scene} scene */
export function cellView(scene) {
  const node = scene.query.get('node');
  return [
    h('h1.unseen', {}, 'Cell'),
    tiles(scene.cell),
    h('div.beside', { key: 'nodes' }, mapCard(scene), node && nodeCard(node, scene)),
    card('Recently', periodChoice(), loaded(watchActivity(), (samples) => plots(scene.cell, samples))),
  ];
}
