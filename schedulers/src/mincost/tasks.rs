//! Tasks are no vertices. Each sits at its cheapest choice, as one unit of that vertex's excess.

use std::ops::Range;

use super::graph::Graph;
use super::ids::{Costed, Id, Table, Task, Vertex};
use super::{Cost, MAX_CHOICES, MAX_TASKS};

pub type Choice = Costed<Vertex>;

/// Where a task's choices lie among all.
#[derive(Clone, Copy, Debug, Default)]
struct Run {
    first: u32,
    length: u32,
}

impl Run {
    fn range(self) -> Range<usize> {
        self.first as usize..self.first as usize + self.length as usize
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Record {
    run: Run,
    /// Among the residents of its seat.
    position: u32,
}

/// Repeats what a search needs of a task, to spare it two cache misses.
#[derive(Clone, Copy, Debug)]
pub struct Resident {
    pub seated: Costed<Task>,
    run: Run,
}

#[derive(Debug, Default)]
pub struct Tasks {
    pub seats: Table<Task, Choice>,
    records: Table<Task, Record>,
    choices: Vec<Choice>,
    pub residents: Table<Vertex, Vec<Resident>>,
    /// The tasks that name each vertex. Empty until a search first needs them.
    pub suitors: Table<Vertex, Vec<Costed<Task>>>,
    /// Of each choice, among its vertex's suitors.
    suitor_positions: Vec<u32>,
    has_suitors: bool,
    pub without_choice: usize,
    free: Vec<Task>,
    /// By their length.
    free_runs: Vec<Vec<Run>>,
}

impl Tasks {
    pub fn clear(&mut self) {
        self.seats.rows.clear();
        self.records.rows.clear();
        self.choices.clear();
        self.free.clear();
        self.free_runs.iter_mut().for_each(Vec::clear);
        (self.has_suitors, self.without_choice) = (false, 0);
    }

    pub fn open(&mut self, vertex: Vertex) {
        if vertex == self.residents.next_id() {
            self.residents.rows.push(Vec::new());
            self.suitors.rows.push(Vec::new());
        }
        self.residents[vertex].clear();
        self.suitors[vertex].clear();
    }

    pub fn add(&mut self, graph: &mut Graph, choices: &[(Vertex, Cost)]) -> Task {
        let task = self.free.pop().unwrap_or(self.seats.next_id());
        assert!(task.index() < MAX_TASKS, "a network has at most {MAX_TASKS} tasks");
        let run = self.vacant_run(choices.len());
        for (choice, &(vertex, cost)) in self.choices[run.range()].iter_mut().zip(choices) {
            *choice = Choice::new(vertex, cost);
            graph.junctions[vertex].named += 1;
        }
        self.records.put(task, Record { run, position: 0 });
        self.seats.put(task, Choice::default());
        if self.has_suitors {
            self.list_as_suitor(task);
        }
        match self.cheapest(task, &graph.prices) {
            Some(choice) => self.sit(graph, task, choice),
            None => self.without_choice += 1,
        }
        task
    }

    fn vacant_run(&mut self, length: usize) -> Run {
        self.free_runs.get_mut(length).and_then(Vec::pop).unwrap_or_else(|| {
            let first = self.choices.len();
            assert!(first + length <= MAX_CHOICES, "a network has at most {MAX_CHOICES} choices");
            self.choices.resize(first + length, Choice::default());
            Run { first: first as u32, length: length as u32 }
        })
    }

    pub fn remove(&mut self, graph: &mut Graph, task: Task) {
        let run = self.records[task].run;
        if run.length == 0 {
            self.without_choice = self.without_choice.checked_sub(1).expect("a task is removed only once");
        } else {
            self.stand(graph, task);
        }
        for index in run.range() {
            graph.junctions[self.choices[index].id()].named -= 1;
            if self.has_suitors {
                self.unlist_choice(index);
            }
        }
        if self.free_runs.len() <= run.length as usize {
            self.free_runs.resize_with(run.length as usize + 1, Vec::new);
        }
        self.free_runs[run.length as usize].push(run);
        (self.records[task], self.seats[task]) = Default::default();
        self.free.push(task);
    }

    /// Returns the steps that it took.
    pub fn list_suitors(&mut self, graph: &Graph) -> usize {
        if std::mem::replace(&mut self.has_suitors, true) {
            return 0;
        }
        for vertex in (0..graph.prices.rows.len()).map(Vertex::at) {
            self.suitors[vertex].reserve(graph.junctions[vertex].named as usize);
        }
        (0..self.records.rows.len()).for_each(|task| self.list_as_suitor(Task::at(task)));
        self.choices.len()
    }

    fn list_as_suitor(&mut self, task: Task) {
        self.suitor_positions.resize(self.choices.len(), 0);
        let range = self.records[task].run.range();
        for (choice, position) in self.choices[range.clone()].iter().zip(&mut self.suitor_positions[range]) {
            let suitors = &mut self.suitors[choice.id()];
            *position = suitors.len() as u32;
            suitors.push(Costed::new(task, choice.cost()));
        }
    }

    fn unlist_choice(&mut self, index: usize) {
        let (vertex, position) = (self.choices[index].id(), self.suitor_positions[index]);
        let suitors = &mut self.suitors[vertex];
        suitors.swap_remove(position as usize);
        let Some(moved) = suitors.get(position as usize) else { return };
        for index in self.records[moved.id()].run.range() {
            if self.choices[index].id() == vertex && self.suitor_positions[index] as usize == suitors.len() {
                self.suitor_positions[index] = position;
            }
        }
    }

    pub fn choice_count(&self) -> usize {
        self.choices.len()
    }

    pub fn choices(&self, task: Task) -> &[Choice] {
        &self.choices[self.records[task].run.range()]
    }

    pub fn choices_at_hand(&self, resident: &Resident) -> &[Choice] {
        &self.choices[resident.run.range()]
    }

    /// By cost and price together; the first of equals.
    pub fn cheapest(&self, task: Task, prices: &Table<Vertex, Cost>) -> Option<Choice> {
        self.choices(task).iter().copied().min_by_key(|choice| choice.cost() + prices[choice.id()])
    }

    pub fn choice_of(&self, task: Task, vertex: Vertex) -> Choice {
        let there = self.choices(task).iter().copied().filter(|choice| choice.id() == vertex);
        there.min_by_key(|choice| choice.cost()).expect("the task names the vertex")
    }

    pub fn reseat_all(&mut self, graph: &mut Graph) {
        for task in (0..self.records.rows.len()).map(Task::at) {
            if let Some(choice) = self.cheapest(task, &graph.prices) {
                self.shift(graph, task, choice.id());
            }
        }
    }

    pub fn shift(&mut self, graph: &mut Graph, task: Task, vertex: Vertex) {
        let choice = self.choice_of(task, vertex);
        self.stand(graph, task);
        self.sit(graph, task, choice);
    }

    fn sit(&mut self, graph: &mut Graph, task: Task, choice: Choice) {
        let (record, residents) = (&mut self.records[task], &mut self.residents[choice.id()]);
        record.position = residents.len() as u32;
        residents.push(Resident { seated: Costed::new(task, choice.cost()), run: record.run });
        self.seats[task] = choice;
        graph.credit(choice.id(), 1);
    }

    fn stand(&mut self, graph: &mut Graph, task: Task) {
        let (vertex, position) = (self.seats[task].id(), self.records[task].position);
        self.residents[vertex].swap_remove(position as usize);
        if let Some(moved) = self.residents[vertex].get(position as usize) {
            self.records[moved.seated.id()].position = position;
        }
        graph.credit(vertex, -1);
    }

    pub fn total_cost(&self) -> i128 {
        self.seats.rows.iter().map(|seat| i128::from(seat.cost())).sum()
    }
}
