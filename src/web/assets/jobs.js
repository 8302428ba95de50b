// The list of jobs, newest first.

/** @import {Content} from './dom.js' */
/** @import {Job, Scene} from './types.js' */
import { h } from './dom.js';
import { watch } from './feeds.js';
import { between, moment } from './format.js';
import { amended, jobAddress, queueAddress } from './route.js';
import { badge, card, choice, chosen, goField, link, loaded, pager, position, progress, remark, table } from './widgets.js';

const JOBS_PER_PAGE = 50;
/** @type {[string, string][]} */
const UNFINISHED = [['', 'All'], ['pending', 'Pending'], ['running', 'Running']];
/** @type {[string, string][]} */
const FINISHED = [['succeeded', 'Succeeded'], ['failed', 'Failed'], ['cancelled', 'Cancelled']];

/** @param {Job[]} jobs one more than a page, if there are more @returns {Content} */
function list(jobs) {
  const shown = jobs.slice(0, JOBS_PER_PAGE);
  const rows = table(['>ID', 'Name or command', 'State', 'Tasks', 'Queue', 'Owner', '>Age', '>Took'], shown.map((job) => [
    job.id,
    link(jobAddress(job.id), job.id),
    h('a.clipped.quiet', { href: jobAddress(job.id), tabindex: -1 }, job.name ?? h('code', {}, job.synopsis)),
    badge(job.state),
    progress(job.tasks),
    h('a.quiet', { href: queueAddress(job.queue), tabindex: -1 }, job.queue),
    job.owner,
    h('time', { title: moment(job.submitted) }, between(job.submitted)),
    job.finished ? between(job.submitted, job.finished) : '–',
  ]));
  return [
    shown.length > 0 ? rows : remark('There are no such jobs.'),
    pager('', [
      ['Newest', position('before') > 0 && { before: null }],
      ['Older', jobs.length > shown.length && { before: shown[shown.length - 1].id }],
    ]),
  ];
}

/** @param {Scene} scene */
export function jobsView({ cell, query }) {
  const [states, queue] = [cell.kubernetes ? UNFINISHED : [...UNFINISHED, ...FINISHED], query.get('queue')];
  const jobs = watch('jobs', { state: chosen('state', states), queue, before: position('before') || null, limit: JOBS_PER_PAGE + 1 });
  const controls = [
    queue && h('a.badge', { href: amended({ queue: null, before: null }), title: 'Show all queues' }, `queue ${queue} ×`),
    goField(cell.kubernetes ? 'Go to job or namespace/pod' : 'Go to job or task', jobAddress),
    choice('State', 'state', states, 'before'),
  ];
  return [
    h('h1.unseen', {}, 'Jobs'),
    card('Jobs', controls, loaded(jobs, list), cell.kubernetes && remark('Only pods that have not finished are known here. Use kubectl to change them.')),
  ];
}
