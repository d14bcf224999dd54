//! An exhaustive model check of the real transitions.
//!
//! Two CEPs share a network that keeps every message for ever, and may deliver any of them at
//! any time or never: that is all loss, repetition and reordering at once. The timers may fire, and
//! the applications may make any call, at any time. They are a connection, or a look-up.

use alloc::collections::BTreeSet;
use alloc::vec;
use alloc::vec::Vec;

use rdma_mad::{AprStatus, CmRetries, RejectReason, SidrStatus};
use stateright::{Checker, Model, Property};

use super::calls::{Call, Expiry};
use super::receive::Received;
use super::{Machine, Outgoing, Role, Step, Timer};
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
    /// Whether it has taken a LAP, so that any other is a copy.
    has_lap: bool,
    proposals: u8,
    established: u8,
    /// The status of the SIDR_REP that it gave.
    answer: Option<SidrStatus>,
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
        end.has_lap |= step.event == Some(EventKind::PathProposed);
        if let (Some(Outgoing::SidrRep), false) = (step.send, step.is_repeat) {
            end.answer = Some(if let Input::Call(Call::Answer(status)) = input {
                status
            } else {
                SidrStatus::REJECTED
            });
        }
        end.timer = match step.timer {
            Timer::Keep => end.timer && !matches!(input, Input::Expire(_)),
            timer => timer != Timer::Stop,
        };
        end.knows_peer |= matches!(input, Input::Receive(Received::Rep | Received::StaleRep));
        if let Some(event) = step.event {
            end.babbled |=
                machine.is_destroyed() || (end.finals > 0) != (event == EventKind::TimewaitExit);
            end.established += u8::from(event == EventKind::Established);
            end.proposals += u8::from(event == EventKind::PathProposed);
            end.finals += u8::from(matches!(event, EventKind::Ended(_)));
        }
        let sent = step.send.map(|message| on_the_wire(message, end.answer));
        world.notified |= input == Input::Call(Call::NotifyEstablished) && step.event.is_some();
        world.network[1 - side].extend(sent);
        Some(())
    }

    /// Matches a message as the manager does, and answers what matches nothing as it does.
    fn deliver(&self, world: &mut World, side: usize, message: Received) -> Option<()> {
        let end = &mut world.ends[side];
        let needs_both_ids = !matches!(
            message,
            Received::Rep
                | Received::StaleRep
                | Received::Rej(_)
                | Received::Mra(_)
                | Received::SidrRep(_)
        );
        match (end.machine, message) {
            (None, Received::Req | Received::SidrReq) => {
                let role = if message == Received::Req { Role::Passive } else { Role::Answerer };
                end.machine = Some(Machine::start(role, CmRetries::masked(1), true).0);
                end.knows_peer = true;
            }
            (Some(machine), _)
                if machine.takes_messages() && (end.knows_peer || !needs_both_ids) =>
            {
                let is_copy = message == Received::Lap && end.has_lap;
                self.apply(
                    world,
                    side,
                    Input::Receive(if is_copy { Received::RepeatedLap } else { message }),
                )?;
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
        world.ends[side].machine.is_none_or(|machine| !machine.takes_messages())
    }

    /// What `end` sends when it gets `message`.
    fn answer_to(&self, end: &End, message: Received) -> Option<Outgoing> {
        self.step(&mut end.machine?, Input::Receive(message))?.send
    }

    /// Whether `end` gives a peer that lost its answer that answer again.
    fn answers_repeats(&self, end: &End, machine: Machine) -> bool {
        let answers = |message, answer| self.answer_to(end, message) == Some(answer);
        let request = if machine.role == Role::Active { Received::Rep } else { Received::Req };
        let repeats_refusal = machine
            .refusal
            .is_none_or(|(subject, reason)| answers(request, Outgoing::Rej(subject, reason)));
        repeats_refusal
            && match (machine.role, machine.state) {
                (Role::Answerer, State::Timewait) => answers(Received::SidrReq, Outgoing::SidrRep),
                (Role::Active, State::Established) => answers(Received::Rep, Outgoing::Rtu),
                (Role::Active, State::DreqSent) => {
                    answers(Received::Rep, Outgoing::Rtu) && answers(Received::Dreq, Outgoing::Drep)
                }
                (_, State::DreqSent | State::Timewait) => answers(Received::Dreq, Outgoing::Drep),
                _ => true,
            }
    }
}

/// `answer` is the status of a SIDR_REP. A stateless REJ is let match more than it really can.
fn on_the_wire(message: Outgoing, answer: Option<SidrStatus>) -> Received {
    match message {
        Outgoing::Req => Received::Req,
        Outgoing::Mra(subject) => Received::Mra(subject),
        Outgoing::Rej(_, reason) => Received::Rej(reason),
        Outgoing::StaleRej => Received::Rej(RejectReason::STALE_CONNECTION),
        Outgoing::Rep => Received::Rep,
        Outgoing::Rtu => Received::Rtu,
        Outgoing::Dreq => Received::Dreq,
        Outgoing::Drep => Received::Drep,
        Outgoing::SidrReq => Received::SidrReq,
        Outgoing::SidrRep => Received::SidrRep(answer.unwrap()),
        Outgoing::Lap => Received::Lap,
        Outgoing::Apr => Received::Apr(AprStatus::SUCCESS),
    }
}

fn machines(world: &World) -> impl Iterator<Item = (&End, Machine)> {
    world.ends.iter().filter_map(|end| Some((end, end.machine?)))
}

impl Model for Protocol {
    type State = World;
    type Action = (usize, Input);

    fn init_states(&self) -> Vec<World> {
        let begun_by = |role| {
            let mut world = World::default();
            let (machine, step) = Machine::start(role, CmRetries::masked(1), true);
            world.ends[ACTIVE] =
                End { machine: Some(machine), timer: step.timer == Timer::Await, ..End::default() };
            world.network[PASSIVE].extend(step.send.map(|request| on_the_wire(request, None)));
            world
        };
        vec![begun_by(Role::Active), begun_by(Role::Resolver)]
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
            Answer(SidrStatus::SUCCESS),
            Answer(SidrStatus::NO_QP),
            ProposePath,
            AnswerPath,
            Migrate,
            Close,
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
                world
                    .ends
                    .iter()
                    .all(|end| !end.babbled && end.established <= 1 && end.proposals <= 1)
            }),
            P::always("the passive side is up only after the active one", |_, world| {
                world.notified || world.ends[PASSIVE].established <= world.ends[ACTIVE].established
            }),
            P::always("a timer runs just when the peer or the clock is awaited", |_, world| {
                machines(world).all(|(end, machine)| {
                    end.timer
                        == (machine.awaited().is_some()
                            || (machine.is_over() && machine.takes_messages()))
                })
            }),
            P::always("repeats are answered", |protocol, world| {
                machines(world).all(|(end, machine)| protocol.answers_repeats(end, machine))
            }),
            P::always("nothing is stuck", |protocol, world| {
                [ACTIVE, PASSIVE].into_iter().all(|side| protocol.winds_down(world.clone(), side))
            }),
            P::sometimes("a look-up is resolved", |_, world| {
                world.ends[PASSIVE].answer == Some(SidrStatus::SUCCESS)
                    && world.ends[ACTIVE].finals == 1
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
    let faults: [(&str, Sabotage); 8] = [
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
        ("repeats are answered", |state, input, step| {
            if (state, input) == (State::Timewait, Input::Receive(Received::SidrReq)) {
                step.send = None;
            }
        }),
        ("repeats are answered", |state, input, step| {
            if (state, input) == (State::Closed, Input::Receive(Received::Req)) {
                step.send = None;
            }
        }),
        ("events come in order, and never after destroy", |_, input, step| {
            if input == Input::Receive(Received::RepeatedLap) {
                step.event = Some(EventKind::PathProposed);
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
