CREATE TABLE cell (
    id INTEGER NOT NULL,
    -- The longest that an agent's tasks may outlast its last contact, in microseconds. A restart with a
    -- shorter lease must still wait out the leases that were granted before it.
    patience INTEGER NOT NULL
);

-- The state is the snapshot's parts joined in order, plus the batches in the log.
CREATE TABLE snapshot (part INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, body BLOB NOT NULL);
CREATE TABLE log (sequence INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, body BLOB NOT NULL);

CREATE TABLE submissions (
    owner TEXT NOT NULL,
    key TEXT NOT NULL,
    first_job INTEGER NOT NULL,
    last_job INTEGER NOT NULL,
    PRIMARY KEY (owner, key)
) WITHOUT ROWID;
CREATE INDEX submissions_by_job ON submissions (last_job);

-- The rest is history. Times are microseconds since 1970.
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    owner TEXT NOT NULL,
    queue TEXT NOT NULL,
    state TEXT NOT NULL,
    finished INTEGER NOT NULL,
    body BLOB NOT NULL,
    -- Items and environments: large, and needed only for a retry.
    inputs BLOB NOT NULL
);
CREATE INDEX jobs_by_age ON jobs (finished);
CREATE INDEX jobs_by_queue ON jobs (queue);
CREATE INDEX jobs_by_state ON jobs (state);

-- What a finished job was still waiting for, so that a retry of that can revive it.
CREATE TABLE awaited (job INTEGER NOT NULL, parent INTEGER NOT NULL, PRIMARY KEY (job, parent)) WITHOUT ROWID;
CREATE INDEX awaited_by_parent ON awaited (parent);

CREATE TABLE attempts (
    sequence INTEGER PRIMARY KEY,
    job INTEGER NOT NULL,
    stage INTEGER NOT NULL,
    task INTEGER NOT NULL,
    ended INTEGER NOT NULL,
    -- It wrote something, or may have.
    has_output INTEGER NOT NULL,
    -- It left its task to its twin.
    is_undecided INTEGER NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX attempts_by_task ON attempts (job, stage, task);
CREATE INDEX attempts_with_output ON attempts (job) WHERE has_output;

CREATE TABLE backups (
    job INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    stage INTEGER NOT NULL,
    task INTEGER NOT NULL,
    body BLOB NOT NULL,
    -- An encoded option: none until the backup has ended.
    outcome BLOB NOT NULL DEFAULT x'00',
    PRIMARY KEY (job, attempt)
) WITHOUT ROWID;
