// A page of a job's tasks, each with its attempts as bars along the time.

/** @import {Content} from './dom.js' */
/** @import {Attempt, Job, Task, TaskPage} from './types.js' */
import { path } from './api.js';
import { h } from './dom.js';
import { watch } from './feeds.js';
import { between, bytes, clock, duration, moment, now, percent } from './format.js';
import { amended } from './route.js';
import { badge, card, choice, chosen, goField, jobLink, loaded, nodeLink, pager, position, remark, share, table, total } from './widgets.js';

const TASKS_PER_PAGE = 50;
/** @type {[string, string][]} */
const STATES = [['', 'All'], ['pending', 'Pending'], ['running', 'Running'], ['failed', 'Failed'], ['cancelled', 'Cancelled']];

/** @param {Job} job @param {boolean} isLive @returns {{data?: TaskPage, error?: Error}} */
export const watchTasks = (job, isLive) =>
  watch(path`jobs/${job.target}/tasks`, { state: chosen('state', STATES), from: position('from'), limit: TASKS_PER_PAGE }, { isLive });

/** @param {Attempt} attempt */
const stateOf = (attempt) => attempt.outcome ?? 'running';
/** @param {Attempt} attempt */
const span = ({ started, ended }) => [Date.parse(started), ended ? Date.parse(ended) : Math.max(now(), Date.parse(started))];

/** @param {Job} job @param {Task[]} tasks @returns {Content} */
function chart(job, tasks) {
  const attempts = tasks.flatMap((task) => task.attempts);
  const times = attempts.flatMap(span);
  const [start, end] = times.length > 0 ? [Math.min(...times), Math.max(...times)] : [Date.parse(job.submitted), now()];
  const length = Math.max(end - start, 1);
  const bar = (/** @type {Attempt} */ attempt) => {
    const [from, to] = span(attempt);
    const words = `${attempt.is_backup ? 'Backup, attempt' : 'Attempt'} ${attempt.attempt} on ${attempt.node}, ${duration((to - from) / 1000)}: ${attempt.detail}`;
    const style = { left: share((from - start) / length), width: share((to - from) / length) };
    return h('span.attempt', { class: attempt.is_backup && 'backup', 'data-state': stateOf(attempt), role: 'img', title: words, style });
  };
  const row = (/** @type {Task} */ { task, state, attempts }) => {
    const last = attempts.findLast(({ outcome }) => outcome === 'succeeded') ?? attempts.at(-1);
    return h('li', { key: task }, jobLink(task), badge(state), h('div.track', {}, attempts.map(bar)),
      h('span.number', {}, last && between(last.started, last.ended)), h('span.clipped', {}, last && nodeLink(last.node)));
  };
  const ticks = times.length > 0 ? [clock(start), ...[1, 2, 3, 4].map((quarter) => `+${duration((quarter * length) / 4000)}`)] : [];
  const kinds = [...new Set(attempts.map(stateOf))].sort();
  return [
    h('div.scroll', {}, h('ol.timeline', {},
      h('li.axis', { 'aria-hidden': 'true' }, h('div', {}, ticks.map((tick, at) => h('span', { style: { left: share(at / 4) } }, tick)))),
      tasks.map(row))),
    h('ul.legend', {},
      kinds.map((kind) => h('li', {}, h('span.swatch', { 'data-state': kind }), kind)),
      attempts.some((attempt) => attempt.is_backup) && h('li', {}, h('span.swatch.backup'), 'backup')),
  ];
}

/** @param {Job} job @param {{data?: TaskPage, error?: Error}} feed @param {boolean} isLiveOnly ended tasks are not known */
export function timelineCard(job, feed, isLiveOnly) {
  const [from, state] = [position('from'), chosen('state', STATES)];
  const controls = total(job.tasks) > 1 && [
    total(job.tasks) > TASKS_PER_PAGE && goField('Start at task number', (text) => amended({ from: text.replaceAll(',', '') })),
    choice('State', 'state', isLiveOnly ? STATES.slice(0, 3) : STATES, 'from'),
  ];
  return card('Timeline', controls, loaded(feed, ({ tasks, next }) => [
    tasks.length > 0 ? chart(job, tasks) : remark('There are no such tasks.'),
    pager('', [
      ['First', from > 0 && { from: null }],
      // Among chosen tasks, nothing says where the page before began.
      ['Previous', from > 0 && !state && !isLiveOnly && { from: Math.max(0, from - TASKS_PER_PAGE) }],
      ['Next', next !== null && { from: next }],
    ]),
  ]));
}

/** @param {Task} task */
export const attemptsCard = ({ attempts }) =>
  card('Attempts', null, table(['>Attempt', 'Outcome', 'Node', 'Scheduler', 'Started', '>Time', '>CPU time', '>Peak memory', 'Detail'], attempts.map((own) => [
    own.attempt,
    [own.is_backup && '(backup) ', own.attempt],
    badge(stateOf(own)),
    nodeLink(own.node),
    own.scheduler,
    moment(own.started),
    between(own.started, own.ended),
    own.cpu_time_s > 0 ? duration(own.cpu_time_s) : '–',
    own.peak_memory > 0 ? bytes(own.peak_memory) : '–',
    h('span.wrapped', {}, own.detail, own.progress !== null && `, ${percent(100 * own.progress)} done`),
  ])));
