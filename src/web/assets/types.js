// The parts of the API's documents that the page reads. Only type checkers load this file.

/** @typedef {'pending' | 'running' | 'succeeded' | 'failed' | 'cancelled'} WorkState */
/** @typedef {'ready' | 'cordoned' | 'draining' | 'set-aside' | 'disconnected' | 'lost'} NodeState */
/** @typedef {'cpu' | 'memory' | 'gpu'} Resource */
/** @typedef {Record<WorkState, number>} TaskCounts */
/** @typedef {Record<Resource, number> & {resources?: Record<string, number>}} Resources */
/** @typedef {{name: string, role: 'admin' | 'user' | 'viewer'}} Caller */

/**
 * @typedef {{version: string, now: string, kubernetes: 'leader' | 'loading' | 'standby' | null, capacity: Resources,
 *   used: Resources, nodes: Partial<Record<NodeState, number>>, jobs: number, running: number, pending: number}} Cell
 */
/**
 * @typedef {{total: number, racks: {name: string | null, nodes: number}[], names: string[], states: NodeState[],
 *   tasks: number[]} & Record<Resource, (number | null)[]>} NodeMap
 */
/**
 * @typedef {{name: string, state: NodeState, set_aside?: {detail: string}, capacity: Resources, used: Resources,
 *   tasks: number, load: number | null, host: string, rack: string | null, labels: Record<string, string>, taints: string[],
 *   running: {task: string, job_name: string | null, started: string}[]}} NodeDetail
 */
/** @typedef {{placements: number, transactions: number, conflicts: number, fallbacks: number, busy_s: number}} Effort */
/**
 * @typedef {{time: string, running: number, pending: number, schedulers: Record<string, Effort>}
 *   & Record<Resource, number | null>} Sample
 */
/**
 * @typedef {Effort & {name: string, policy: string, threads: number, queues: string[], total_wait_s: number,
 *   longest_wait_s: number | null, connected?: boolean}} Scheduler
 */
/** @typedef {{loser: string, winner: string | null, reason: string, claims: number, rescued: number, nodes: string[]}} Conflict */
/**
 * @typedef {{name: string, scheduler: string | null, weight: number, guarantee_percent: number | null,
 *   limit_percent: number | null, guarantee?: Record<string, number>, limit?: Record<string, number>, stopped: boolean,
 *   used_percent: number, demand_percent: number, fair_share_percent: number, jobs: number, running: number, pending: number}} Queue
 */
/** @typedef {{name: string, state: WorkState, tasks: TaskCounts, command?: string[], demand: Resources, time_limit_s: number | null}} Stage */
/**
 * @typedef {{id: number, target: string, state: WorkState, tasks: TaskCounts, name: string | null, synopsis: string,
 *   owner: string, queue: string, priority: number, deadline: string | null, after: number[], submitted: string,
 *   finished: string | null, stages?: Stage[], backups?: object[]}} Job
 */
/**
 * @typedef {{attempt: number, is_backup: boolean, node: string, scheduler: string, started: string, ended: string | null,
 *   outcome: string | null, detail: string, cpu_time_s: number, peak_memory: number, progress: number | null}} Attempt
 */
/** @typedef {{task: string, state: WorkState, attempts: Attempt[]}} Task */
/** @typedef {{tasks: Task[], next: number | null, may_control: boolean}} TaskPage */
/**
 * @typedef {{state: WorkState, reasons: {task: string, tasks: number, state: WorkState, detail: string}[],
 *   stragglers?: {task: string, node: string, reason: string, restraint: string}[],
 *   backups?: {task: string, node: string, original_node: string, state: string, reason: string | null}[]}} Why
 */
/**
 * @typedef {{type: 'output', task: string, attempt: number, stream: string, offset: number, text?: string, base64?: string}
 *   | {type: 'missing', task: string, attempt: number, cause: string} | {type: 'closed' | 'end'}} LogLine
 */

/** @typedef {{cell: Cell, caller: Caller, subject: string, query: URLSearchParams}} Scene What a view is drawn from. */

export {};
