mod commit;
mod fixture;
mod holds;
mod jobs;
mod nodes;
mod queues;
mod random;
mod requests;
