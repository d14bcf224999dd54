//! An exhaustive model check of the real transitions.
//!
//! Two CEPs share a network that keeps every message for ever, and may deliver any of them at
//! any time or never: that is all loss, repetition and reordering at once. The timers may fire, and
//! the applications may make any call, at any time.

use alloc::collections::BTreeSet;
use alloc::vec;
use alloc::vec::Vec;

use rdma_mad::{AprStatus, CmRetries, Kind, RejectReason};
use stateright::{Checker, Model, Property};

use super::{Call, Expiry, Machine, Received, Role, Send, Step, Timer};
use crate::{EventKind, State};

const ACTIVE: usize = 0;
const PASSIVE: usize = 1;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
struct End {
    /// The passive side has none until a REQ arrives.
    machine: Option<Machine>,
    timer: bool,
    /// Whether it has the peer's comm ID.
    knows_peer: bool,
    established: u8,
    finals: u8,
    /// It raised an event that it must not have.
    babbled: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct World {
    ends: [End; 2],
    /// The messages that were ever sent to each end.
    network: [BTreeSet<Received>; 2],
    /// The passive application claimed to have seen data.
    notified: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Input {
    Receive(Received),
    Call(Call),
    Expire(Expiry),
}

/// Breaks a rule on purpose: it may change the step that an input gave in a state.
type Sabotage = fn(State, Input, &mut Step);

struct Protocol(Sabotage);

impl Protocol {
    /// `None` if the machine refuses the call.
    fn step(&self, machine: &mut Machine, input: Input) -> Option<Step> {
        let before = machine.state();
        let mut step = match input {
            Input::Receive(message) => machine.receive(message),
            Input::Call(call) => machine.call(call).ok()?,
            Input::Expire(expiry) => machine.expire(expiry),
        };
        self.0(before, input, &mut step);
        Some(step)
    }

    fn apply(&self, world: &mut World, side: usize, input: Input) -> Option<()> {
        let end = &mut world.ends[side];
        let machine = end.machine.as_mut()?;
        let step = self.step(machine, input)?;
        end.timer = match step.timer {
            Timer::Keep => end.timer && !matches!(input, Input::Expire(_)),
            timer => timer != Timer::Stop,
        };
        end.knows_peer |= matches!(input, Input::Receive(Received::Rep | Received::StaleRep));
        if let Some(event) = step.event {
            end.babbled |=
                machine.is_destroyed() || (end.finals > 0) != (event == EventKind::TimewaitExit);
            end.established += u8::from(event == EventKind::Established);
            end.finals += u8::from(matches!(event, EventKind::Ended(_)));
        }
        world.notified |= input == Input::Call(Call::NotifyEstablished) && step.event.is_some();
        world.network[1 - side].extend(step.send.and_then(on_the_wire));
        Some(())
    }

    /// Matches a message as the manager does, and answers what matches nothing as it does.
    fn deliver(&self, world: &mut World, side: usize, message: Received) -> Option<()> {
        let end = &mut world.ends[side];
        let needs_both_ids = !matches!(
            message,
            Received::Rep | Received::StaleRep | Received::Rej(_) | Received::Mra(_)
        );
        match (end.machine.map(|machine| machine.state()), message) {
            (None, Received::Req) => {
                end.machine = Some(Machine::start(Role::Passive, CmRetries::masked(1), true).0);
                end.knows_peer = true;
            }
            (Some(state), _) if state != State::Closed && (end.knows_peer || !needs_both_ids) => {
                self.apply(world, side, Input::Receive(message))?;
            }
            (_, Received::Dreq) => drop(world.network[1 - side].insert(Received::Drep)),
            _ => return None,
        }
        Some(())
    }

    /// Whether an end that is destroyed and never hears another word is gone after its timers.
    fn winds_down(&self, mut world: World, side: usize) -> bool {
        self.apply(&mut world, side, Input::Call(Call::Destroy));
        for _ in 0..4 {
            if world.ends[side].timer {
                self.apply(&mut world, side, Input::Expire(Expiry::Interval));
            }
        }
        world.ends[side].machine.is_none_or(|machine| machine.state() == State::Closed)
    }

    /// Whether an end in one of `states` answers `message` with `answer`.
    fn answers(&self, end: &End, states: &[State], message: Received, answer: Received) -> bool {
        let machine = end.machine.filter(|machine| states.contains(&machine.state()));
        machine.is_none_or(|mut machine| {
            self.step(&mut machine, Input::Receive(message))
                .and_then(|step| on_the_wire(step.send?))
                == Some(answer)
        })
    }
}

/// A repeated REJ is in the network already. A stateless one is let match more than it really can.
fn on_the_wire(send: Send) -> Option<Received> {
    Some(match send {
        Send::Mra(subject) => Received::Mra(subject),
        Send::Rej(_, reason) => Received::Rej(reason),
        Send::Stale => Received::Rej(RejectReason::STALE_CONNECTION),
        Send::New(kind) | Send::Again(kind) => match kind {
            Kind::Req => Received::Req,
            Kind::Rep => Received::Rep,
            Kind::Rtu => Received::Rtu,
            Kind::Dreq => Received::Dreq,
            Kind::Drep => Received::Drep,
            Kind::Lap => Received::Lap,
            Kind::Apr => Received::Apr(AprStatus::SUCCESS),
            _ => return None,
        },
    })
}

fn machines(world: &World) -> impl Iterator<Item = (&End, Machine)> {
    world.ends.iter().filter_map(|end| Some((end, end.machine?)))
}

impl Model for Protocol {
    type State = World;
    type Action = (usize, Input);

    fn init_states(&self) -> Vec<World> {
        let mut world = World::default();
        let (machine, step) = Machine::start(Role::Active, CmRetries::masked(1), true);
        world.ends[ACTIVE] =
            End { machine: Some(machine), timer: step.timer == Timer::Await, ..End::default() };
        world.network[PASSIVE].extend(step.send.and_then(on_the_wire));
        vec![world]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Self::Action>) {
        use Call::*;
        let calls = [
            Accept,
            Confirm,
            Reject(RejectReason::CONSUMER),
            Delay,
            NotifyEstablished,
            Disconnect,
            ProposePath,
            AnswerPath,
            Migrate,
            Destroy,
        ];
        for (side, end) in world.ends.iter().enumerate() {
            let held = end.machine.is_some_and(|machine| !machine.is_destroyed());
            let waits_for_rep =
                end.machine.is_some_and(|machine| machine.state() == State::ReqSent);
            let stale = (waits_for_rep && world.network[side].contains(&Received::Rep))
                .then_some(Received::StaleRep);
            let inputs = (world.network[side].iter().copied().chain(stale).map(Input::Receive))
                .chain(calls.into_iter().filter(|_| held).map(Input::Call))
                .chain(
                    [Expiry::Interval, Expiry::Deadline]
                        .into_iter()
                        .filter(|_| end.timer)
                        .map(Input::Expire),
                );
            actions.extend(inputs.map(|input| (side, input)));
        }
    }

    fn next_state(&self, world: &World, (side, input): Self::Action) -> Option<World> {
        let mut next = world.clone();
        match input {
            Input::Receive(message) => self.deliver(&mut next, side, message)?,
            input => self.apply(&mut next, side, input)?,
        }
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        type P = Property<Protocol>;
        vec![
            P::always("exactly one final event", |_, world| {
                machines(world).all(|(end, machine)| {
                    let over = matches!(
                        machine.state(),
                        State::DreqReceived | State::Timewait | State::Closed
                    );
                    end.finals == u8::from(over) || (machine.is_destroyed() && end.finals == 0)
                })
            }),
            P::always("events come in order, and never after destroy", |_, world| {
                world.ends.iter().all(|end| !end.babbled && end.established <= 1)
            }),
            P::always("the passive side is up only after the active one", |_, world| {
                world.notified || world.ends[PASSIVE].established <= world.ends[ACTIVE].established
            }),
            P::always("a timer runs just when the peer or the clock is awaited", |_, world| {
                machines(world).all(|(end, machine)| {
                    end.timer == (machine.awaited().is_some() || machine.state() == State::Timewait)
                })
            }),
            P::always("repeats are answered", |protocol, world| {
                protocol.answers(
                    &world.ends[ACTIVE],
                    &[State::Established, State::DreqSent],
                    Received::Rep,
                    Received::Rtu,
                ) && (world.ends.iter()).all(|end| {
                    protocol.answers(
                        end,
                        &[State::DreqSent, State::Timewait],
                        Received::Dreq,
                        Received::Drep,
                    )
                })
            }),
            P::always("nothing is stuck", |protocol, world| {
                [ACTIVE, PASSIVE].into_iter().all(|side| protocol.winds_down(world.clone(), side))
            }),
            P::sometimes("both sides connect and close", |_, world| {
                machines(world)
                    .filter(|(end, machine)| {
                        end.established == 1 && machine.state() == State::Closed
                    })
                    .count()
                    == 2
            }),
        ]
    }
}

#[test]
fn no_invariant_breaks_and_nothing_is_stuck() {
    let checker = Protocol(|_, _, _| {}).checker().threads(2).spawn_dfs().join();
    checker.assert_properties();
    std::println!("{} states", checker.unique_state_count());
}

#[test]
fn a_rule_that_is_broken_on_purpose_is_caught() {
    let faults: [(&str, Sabotage); 5] = [
        ("exactly one final event", |state, input, step| {
            if (state, input) == (State::DreqSent, Input::Receive(Received::Dreq)) {
                step.event = None;
            }
        }),
        ("events come in order, and never after destroy", |state, input, step| {
            if (state, input) == (State::Established, Input::Receive(Received::Rtu)) {
                step.event = Some(EventKind::Established);
            }
        }),
        ("a timer runs just when the peer or the clock is awaited", |_, input, step| {
            if input == Input::Call(Call::Accept) {
                step.timer = Timer::Stop;
            }
        }),
        ("repeats are answered", |state, input, step| {
            if (state, input) == (State::DreqSent, Input::Receive(Received::Rep)) {
                step.send = None;
            }
        }),
        ("nothing is stuck", |state, input, step| {
            if state == State::DreqSent && matches!(input, Input::Expire(_)) {
                step.timer = Timer::Stop;
            }
        }),
    ];
    for (property, sabotage) in faults {
        let until_found = stateright::HasDiscoveries::AnyOf([property].into());
        let checker = Protocol(sabotage).checker().finish_when(until_found).spawn_bfs().join();
        assert!(checker.discovery(property).is_some(), "{property}");
    }
}
