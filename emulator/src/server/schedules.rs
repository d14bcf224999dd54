//! The shim's half and the server's half together, under many schedules of their threads.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use shuttle::sync::{Arc, Condvar, Mutex, MutexGuard};
use shuttle::thread;

use super::replies::{Outlet, Replies};
use crate::abi::caller::{Caller, Command, Socket};
use crate::abi::codes::errno::EAGAIN;
use crate::abi::codes::{Errno, code};
use crate::abi::protocol::{ChannelKey, MAX_MESSAGE, Request, Ticket};
use crate::allowance::Owner;
use crate::faults::Site;
use crate::memory::shared::SharedArea;
use crate::node::Ports;
use crate::world::{Channel, Settings, World};

const CHANNEL: ChannelKey = 1;

/// What the kernel holds of one channel.
#[derive(Default)]
struct Queues {
    requests: VecDeque<Vec<u8>>,
    signals: VecDeque<u64>,
    /// Threads that wait for a signal and have not been woken. As on a socket, each signal wakes one.
    sleepers: u32,
    wake_ups: u32,
    is_closed: bool,
}

/// The channel between the two halves, and the program's view of its area.
struct Wire {
    queues: Mutex<Queues>,
    changed: Condvar,
    area: SharedArea,
}

impl Wire {
    fn change<T>(&self, change: impl FnOnce(&mut Queues) -> T) -> T {
        let result = change(&mut self.queues.lock().unwrap());
        self.changed.notify_all();
        result
    }

    fn wait_until(&self, is_ready: impl Fn(&Queues) -> bool) -> MutexGuard<'_, Queues> {
        self.changed.wait_while(self.queues.lock().unwrap(), |queues| !is_ready(queues)).unwrap()
    }

    fn serve(&self, mut replies: Replies) {
        let mut world = World::open(Settings::of(Ports::Private(None))).unwrap();
        let channel = replies.channel(CHANNEL).unwrap();
        world.open_cm(channel);
        while let Some(message) =
            { self.wait_until(|it| it.is_closed || !it.requests.is_empty()).requests.pop_front() }
        {
            let (request, ticket, _) = Request::decode(&message).unwrap();
            let result = match request {
                Request::Write { command, option } => world.write_cm(channel, command, option),
                _ => Ok(Vec::new()),
            };
            replies.reply(&mut world, CHANNEL, (request, ticket), result, self);
        }
    }

    fn write(&self, code: u32, words: &[u32], blocks: bool) -> Result<u32, Errno> {
        let lengths = [words.len() as u16 * 4, 512].map(u16::to_ne_bytes);
        let bytes =
            [&code.to_ne_bytes()[..], lengths.as_flattened(), zerocopy::IntoBytes::as_bytes(words)]
                .concat();
        let caller = Caller {
            socket: Descriptor { wire: self, blocks },
            area: self.area.get(),
            channel: CHANNEL,
        };
        let response = caller.write(Command::parse(&bytes).unwrap(), &[])?;
        // An event's ID follows its `uid`.
        let rest = &response.bytes()[if code == code::GET_EVENT { 8 } else { 0 }..];
        Ok(rest.first_chunk().map_or(0, |word| u32::from_ne_bytes(*word)))
    }

    /// Makes an ID, and queues an event for it.
    fn make_event(&self) -> u32 {
        let space = u32::from_ne_bytes(zerocopy::transmute!([0x106u16, 0]));
        let id = self.write(code::CREATE_ID, &[1, 1, 0, 0, space, 0], true).unwrap();
        self.write(code::WRITE_CM_EVENT, &[id, 0, 18, 0, 0, 0], true).unwrap();
        id
    }

    fn event(&self, blocks: bool) -> Result<u32, Errno> {
        self.write(code::GET_EVENT, &[0; 2], blocks)
    }

    fn is_readable(&self) -> bool {
        self.change(|queues| !queues.signals.is_empty())
    }
}

impl Outlet for Wire {
    fn signal(&self, _: ChannelKey, number: u64) {
        self.change(|queues| {
            queues.signals.push_back(number);
            if queues.sleepers > 0 {
                (queues.sleepers, queues.wake_ups) = (queues.sleepers - 1, queues.wake_ups + 1);
            }
        });
    }

    fn wake(&self, _: &AtomicU32) {
        self.change(|_| ());
    }
}

struct Descriptor<'a> {
    wire: &'a Wire,
    blocks: bool,
}

impl Socket for Descriptor<'_> {
    fn send(&self, request: Request<'_>, ticket: Ticket) -> Result<(), Errno> {
        self.wire.change(|queues| {
            queues.requests.push_back(request.encode(ticket, None, &mut [0; MAX_MESSAGE]).to_vec())
        });
        Ok(())
    }

    fn await_briefly(&self, _: impl Fn() -> bool) {}

    fn sleep(&self, word: &AtomicU32, value: u32) -> Result<(), Errno> {
        drop(self.wire.wait_until(|_| word.load(Relaxed) != value));
        Ok(())
    }

    fn await_signal(&self) -> Result<(), Errno> {
        let mut queues = self.wire.queues.lock().unwrap();
        while self.blocks && queues.signals.is_empty() {
            queues.sleepers += 1;
            queues = self.wire.changed.wait_while(queues, |it| it.wake_ups == 0).unwrap();
            queues.wake_ups -= 1;
        }
        queues.signals.front().map(drop).ok_or(EAGAIN)
    }

    fn take_signal(&self) -> Option<u64> {
        self.wire.change(|queues| queues.signals.pop_front())
    }

    fn process(&self) -> u32 {
        1
    }

    fn has_died(&self, _: u32) -> bool {
        false
    }
}

/// Runs `threads` against a server, and gives `check` what they returned. A lost wake-up is a deadlock.
fn explore(threads: &'static [fn(&Wire) -> u32], check: fn(&Wire, Vec<u32>)) {
    let run = move || {
        let mut replies = Replies::default();
        replies
            .admit(
                Channel {
                    key: CHANNEL,
                    site: Site { host: 1, device: 0 },
                    owner: Owner::default(),
                },
                false,
            )
            .unwrap();
        let wire = Arc::new(Wire {
            queues: Mutex::default(),
            changed: Condvar::new(),
            area: SharedArea::of(replies.area_file(CHANNEL).unwrap().try_clone().unwrap()).unwrap(),
        });
        let start = |work: fn(&Wire) -> u32| {
            let wire = Arc::clone(&wire);
            thread::spawn(move || work(&wire))
        };
        let served = Arc::clone(&wire);
        let server = thread::spawn(move || served.serve(replies));
        let threads: Vec<_> = threads.iter().copied().map(start).collect();
        check(&wire, threads.into_iter().map(|thread| thread.join().unwrap()).collect());
        wire.change(|queues| queues.is_closed = true);
        server.join().unwrap();
    };
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 18;
    shuttle::Runner::new(shuttle::scheduler::PctScheduler::new_from_seed(1, 6, 3000), config)
        .run(run);
}

#[test]
fn each_event_reaches_one_waiter_and_then_the_channel_is_quiet() {
    const WAIT: fn(&Wire) -> u32 = |wire| wire.event(true).unwrap();
    explore(
        &[WAIT, WAIT, WAIT, Wire::make_event, Wire::make_event, Wire::make_event],
        |wire, mut ids| {
            ids.sort_unstable();
            assert_eq!(ids, [1, 1, 2, 2, 3, 3]);
            assert!(!wire.is_readable());
        },
    );
}

#[test]
fn after_any_race_the_channel_is_readable_exactly_while_events_wait() {
    const POLL: fn(&Wire) -> u32 = |wire| wire.event(false).is_ok().into();
    // It gives 1 if the event went with its ID, and so was not taken.
    const DESTROY: fn(&Wire) -> u32 =
        |wire| 1 - wire.write(code::DESTROY_ID, &[0, 0, wire.make_event(), 0], true).unwrap();
    explore(&[POLL, POLL, DESTROY, Wire::make_event, Wire::make_event], |wire, results| {
        for _ in 0..3 - results[..3].iter().sum::<u32>() {
            assert!(wire.is_readable());
            wire.event(false).unwrap();
        }
        assert!(!wire.is_readable());
    });
}
