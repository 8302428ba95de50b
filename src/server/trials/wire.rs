//! A connection. As with TCP, each way keeps its order, and each end learns of a break by itself.

use std::collections::VecDeque;
use std::marker::PhantomData;

use ohm_cellstate::Time;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::dice::Dice;
use crate::protocol::{self, ToAgent, ToServer};

pub struct Pipe<T> {
    /// `None` says that the other end has closed.
    messages: VecDeque<(Time, Option<Vec<u8>>)>,
    pub stalled_until: Time,
    items: PhantomData<T>,
}

pub enum Arrival<T> {
    Items(Vec<T>),
    Closed,
}

impl<T: Serialize + DeserializeOwned> Pipe<T> {
    fn new() -> Self {
        Self { messages: VecDeque::new(), stalled_until: Time::default(), items: PhantomData }
    }

    pub fn send(&mut self, items: impl IntoIterator<Item = T>, dice: &mut Dice) {
        self.messages.push_back((dice.soon(), Some(protocol::encode_all(items))));
    }

    pub fn close(&mut self, dice: &mut Dice) {
        self.messages.push_back((dice.soon(), None));
    }

    /// Loses what is on its way, and all that follows.
    pub fn sever(&mut self) {
        self.stalled_until = Time::NEVER;
    }

    pub fn next_arrival(&self) -> Time {
        self.messages.front().map_or(Time::NEVER, |(due, _)| self.stalled_until.max(*due))
    }

    /// Now and then, a message that `may_repeat` comes twice.
    pub fn receive(&mut self, dice: &mut Dice, may_repeat: fn(&T) -> bool) -> Option<Arrival<T>> {
        if self.next_arrival() > dice.now() {
            return None;
        }
        let Some(message) = self.messages.pop_front()?.1 else { return Some(Arrival::Closed) };
        let items = protocol::decode(&message).unwrap();
        if items.iter().all(may_repeat) && dice.mishap(3) {
            self.messages.push_front((dice.now(), Some(message)));
        }
        Some(Arrival::Items(items))
    }
}

pub struct Wire {
    pub machine: usize,
    pub up: Pipe<ToServer>,
    pub down: Pipe<ToAgent>,
}

impl Wire {
    pub fn new(machine: usize) -> Self {
        Self { machine, up: Pipe::new(), down: Pipe::new() }
    }

    pub fn stall(&mut self, until: Time) {
        self.up.stalled_until = self.up.stalled_until.max(until);
        self.down.stalled_until = self.down.stalled_until.max(until);
    }
}
