// The schedulers: what each has done, how that goes over time, and who loses races to whom.

/** @import {Content} from './dom.js' */
/** @import {Conflict, Effort, Sample, Scheduler} from './types.js' */
import { h } from './dom.js';
import { watch } from './feeds.js';
import { brief, count, duration, percent } from './format.js';
import { period, periodChoice, plot, swatch, watchActivity } from './plot.js';
import { badge, card, joined, loaded, nodeLink, remark, share, table } from './widgets.js';

const RIVALRIES_LISTED = 50;
const NODES_LISTED = 3;
/** Stands for the winner where a race was lost to no one placement, as with a queue's limit. */
const NO_ONE = 'no one';

/** @param {Scheduler[]} schedulers */
const totals = (schedulers) =>
  table(
    ['Scheduler', 'Policy', 'Queues', '>Threads', '>Placements', '>Transactions', '>Conflicts', '>Fallbacks', '>Mean wait', '>Longest wait'],
    schedulers.map((own, colour) => [
      own.name,
      [swatch(colour), own.name],
      [own.policy, own.connected === false && [' ', badge('disconnected')]],
      h('span.clipped', {}, own.queues.join(', ')),
      ...[own.threads, own.placements, own.transactions, own.conflicts, own.fallbacks].map(count),
      own.longest_wait_s === null ? '–' : duration(own.total_wait_s / own.placements),
      own.longest_wait_s === null ? '–' : duration(own.longest_wait_s),
    ]));

/** @param {Scheduler[]} schedulers @param {Sample[]} samples */
function plots(schedulers, samples) {
  /** @param {(gain: (key: keyof Effort) => number, seconds: number, own: Scheduler) => number} measure */
  const series = (measure) =>
    schedulers.flatMap((own, colour) => {
      const values = samples.slice(1).map((sample, at) => {
        const [before, after] = [samples[at], sample].map(({ schedulers }) => schedulers[own.name]);
        // A scheduler that a reload took away and brought back counts from zero.
        if (!before || !after || after.transactions < before.transactions) return null;
        const seconds = (Date.parse(sample.time) - Date.parse(samples[at].time)) / 1000;
        return measure((key) => after[key] - before[key], seconds, own) || 0;
      });
      return own.transactions > 0 ? [{ name: own.name, colour, values }] : [];
    });
  const ends = samples.slice(1);
  return h('div.plots', {},
    plot('Transactions with a conflict', ends, series((gain) => (100 * gain('conflicts')) / gain('transactions')), percent, 1),
    plot('Transactions saved by a fallback', ends, series((gain) => (100 * gain('fallbacks')) / gain('transactions')), percent, 1),
    plot('Placements per second', ends, series((gain, seconds) => gain('placements') / seconds), brief, 1),
    plot('Time spent deciding', ends, series((gain, seconds, own) => Math.min(100, (100 * gain('busy_s')) / seconds / Math.max(own.threads, 1))), percent, 1));
}

/** Claims lost, by loser and winner. @param {Conflict[]} conflicts */
function matrix(conflicts) {
  const winnerOf = (/** @type {Conflict} */ { winner }) => winner ?? NO_ONE;
  const winners = [...new Set(conflicts.map(winnerOf))].sort();
  const rows = [...Map.groupBy(conflicts, ({ loser }) => loser)].sort().map(([loser, own]) => {
    const lostTo = (/** @type {string} */ winner) => own.reduce((sum, one) => sum + (winnerOf(one) === winner ? one.claims : 0), 0);
    return { loser, claims: winners.map(lostTo) };
  });
  const most = Math.max(...rows.flatMap(({ claims }) => claims));
  const heat = (/** @type {number} */ claims) => h('span.heat', { style: { '--heat': share((0.55 * claims) / most) } }, claims ? count(claims) : '–');
  return table(['Claims lost by', ...winners.map((winner) => `>to ${winner}`)], rows.map(({ loser, claims }) => [loser, loser, ...claims.map(heat)]));
}

/** @param {Conflict[]} conflicts @returns {Content} */
function rivalries(conflicts) {
  if (conflicts.length === 0) return remark(`No scheduler has lost a race in the last ${period()}.`);
  return h('div.pair', {}, matrix(conflicts),
    table(['Loser', 'Winner', 'Reason', '>Claims', '>Rescued', 'Mostly on'], conflicts.slice(0, RIVALRIES_LISTED).map((one) => [
      `${one.loser} ${one.winner} ${one.reason}`,
      one.loser,
      one.winner ?? NO_ONE,
      one.reason.replaceAll('_', ' '),
      count(one.claims),
      count(one.rescued),
      joined(one.nodes.slice(0, NODES_LISTED).map(nodeLink), ', '),
    ])));
}

export function schedulersView() {
  /** @type {{data?: Scheduler[], error?: Error}} */
  const schedulers = watch('schedulers');
  const activity = watchActivity();
  return [
    h('h1.unseen', {}, 'Schedulers'),
    card('Schedulers', h('span.remark', {}, 'Since the server started'), loaded(schedulers, totals)),
    card('Recently', periodChoice(), loaded(schedulers, (all) => loaded(activity, (samples) => plots(all, samples)))),
    card('Who lost to whom', h('span.remark', {}, `In the last ${period()}`), loaded(watch('conflicts', { since: period() }), rivalries)),
  ];
}
