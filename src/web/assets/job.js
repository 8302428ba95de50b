// A job, a stage or a task: where it stands, why, and what can be done to it.

/** @import {Content} from './dom.js' */
/** @import {Job, Scene, Stage, TaskPage, Why} from './types.js' */
import { actionButton } from './actions.js';
import { path } from './api.js';
import { h } from './dom.js';
import { watch } from './feeds.js';
import { amount, between, count, duration, moment } from './format.js';
import { logsCard } from './logs.js';
import { jobAddress, queueAddress } from './route.js';
import { attemptsCard, timelineCard, watchTasks } from './timeline.js';
import { RESOURCES, badge, card, facts, jobLink, joined, link, loaded, nodeLink, progress, remark, table, total } from './widgets.js';

const ITEMS_LISTED = 20;
const COMMAND_SHOWN = 2000;

/** @param {{state: string}} work */
const isFinal = ({ state }) => state !== 'pending' && state !== 'running';

/** @param {Job} job */
function kindOf({ id, target }) {
  if (target === String(id)) return 'job';
  return /\.\d+$/.test(target) ? 'task' : 'stage';
}

/** @param {Job} job */
function actions(job) {
  const { target, tasks } = job;
  const object = `${kindOf(job)} ${target}`;
  return [
    tasks.failed + tasks.cancelled > 0 && actionButton({ verb: 'Retry', object, path: path`jobs/${target}/retry`, done: `Retrying ${object}.` }),
    !isFinal(job) && actionButton({
      verb: 'Cancel',
      object,
      path: path`jobs/${target}/cancel`,
      done: `Cancelled ${object}.`,
      warning: 'What runs of it is stopped, and whatever comes after it is cancelled too. A retry starts them anew.',
    }),
  ];
}

/** @param {Job} job @param {TaskPage | undefined} page */
function heading(job, page) {
  const kind = kindOf(job);
  return h('section.card', { key: 'heading' },
    h('p.crumbs', {}, link('#/jobs', 'Jobs'), ' / ', kind !== 'job' && [link(jobAddress(job.id), `job ${job.id}`), ' / '], `${kind} ${job.target}`),
    h('header', {}, h('h1', {}, job.name ?? (job.synopsis || `Job ${job.id}`)), badge(job.state), h('div.controls', {}, page?.may_control && actions(job))),
    total(job.tasks) > 1 && progress(job.tasks),
    facts([
      ['Queue', link(queueAddress(job.queue), job.queue)],
      ['Owner', job.owner],
      ['Priority', job.priority],
      ['Submitted', moment(job.submitted)],
      [job.finished ? 'Job took' : 'Age', between(job.submitted, job.finished)],
      ['Deadline', job.deadline && moment(job.deadline)],
      ['After', job.after.length > 0 && [joined(job.after.slice(0, ITEMS_LISTED).map(jobLink), ', '), job.after.length > ITEMS_LISTED && ', …']],
    ]));
}

/** @param {Why} why @returns {Content} */
function reasons({ reasons, stragglers = [], backups = [] }) {
  const item = (/** @type {string} */ state, /** @type {Content} */ who, /** @type {Content} */ words) =>
    h('li', {}, badge(state), h('span', {}, who), h('p', {}, words));
  const waitingFirst = reasons.toSorted((a, b) => Number(b.state === 'pending') - Number(a.state === 'pending'));
  if (reasons.length === 0) return remark('It has no tasks.');
  return [
    h('ul.reasons', {},
      waitingFirst.slice(0, ITEMS_LISTED).map(({ task, tasks, state, detail }) =>
        item(state, [jobLink(task), tasks > 1 && ` and ${count(tasks - 1)} more`], detail)),
      stragglers.map(({ task, node, reason, restraint }) =>
        item('straggling', jobLink(task), ['on ', nodeLink(node), `: ${reason}. It has no backup: ${restraint}`])),
      backups.slice(-ITEMS_LISTED).map(({ task, node, original_node, state, reason }) =>
        item('backup', jobLink(task), ['on ', nodeLink(node), ` (${state}), as it straggled on `, nodeLink(original_node), reason && `: ${reason}`]))),
    (reasons.length > ITEMS_LISTED || backups.length > ITEMS_LISTED) && remark('There is more. Open a stage or a task to see it.'),
  ];
}

/** @param {Job} job @param {Stage[]} stages */
function stagesCard(job, stages) {
  const hasCommands = stages.some(({ command }) => command?.length);
  const row = (/** @type {Stage} */ { name, tasks, demand, time_limit_s, command = [] }) => {
    const line = command.map((word) => (/^$|\s/.test(word) ? JSON.stringify(word) : word)).join(' ');
    const shown = h('code.command', {}, line.slice(0, COMMAND_SHOWN), line.length > COMMAND_SHOWN && '…');
    return /** @type {[string, ...Content[]]} */ ([
      name,
      link(jobAddress(`${job.id}.${name}`), name),
      progress(tasks),
      ...RESOURCES.map(([resource]) => (demand[resource] ? amount(resource, demand[resource]) : '–')),
      time_limit_s === null ? '–' : duration(time_limit_s),
      ...(hasCommands ? [shown] : []),
    ]);
  };
  const headings = ['Stage', 'Tasks', ...RESOURCES.map(([, name]) => `>${name}`), '>Time limit', ...(hasCommands ? ['Command'] : [])];
  return card('Stages', null, h('div.short', {}, table(headings, stages.map(row))));
}

/** @param {Scene} scene @returns {Content} */
export function jobView({ cell, subject }) {
  /** @type {{data?: Job, error?: Error}} */
  const status = watch(path`jobs/${subject}`);
  const job = status.data;
  const whyCard = (/** @type {{data?: Why, error?: Error}} */ why) =>
    card(why.data?.reasons.some(({ state }) => state === 'pending') ? 'Why it waits' : 'Where it stands', null, loaded(why, reasons));
  if (!job) {
    // A pod can wait outside any job, as when it may not use its queue.
    const why = status.error && subject.includes('/') ? watch(path`jobs/${subject}/why`) : undefined;
    return why?.data ? [h('h1', {}, subject), whyCard(why)] : card(subject, link('#/jobs', 'All jobs'), loaded(status, () => null));
  }
  // A finished job changes only by a retry, which its status shows.
  const isLive = job.finished === null;
  const tasks = watchTasks(job, isLive);
  const only = total(job.tasks) === 1 ? tasks.data?.tasks[0] : undefined;
  return [
    heading(job, tasks.data),
    job.state !== 'succeeded' || job.backups ? whyCard(watch(path`jobs/${subject}/why`, {}, { isLive })) : null,
    job.stages && stagesCard(job, job.stages),
    timelineCard(job, tasks, Boolean(cell.kubernetes)),
    only?.attempts.length ? attemptsCard(only) : null,
    cell.kubernetes ? card('Logs', null, remark(['Kubernetes has them: use ', h('code', {}, 'kubectl logs'), '.'])) : tasks.data && logsCard(job, tasks.data),
  ];
}
