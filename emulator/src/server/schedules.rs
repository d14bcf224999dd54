//! The shim's half and the server's half together, under many schedules of their threads.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use shuttle::sync::{Arc, Condvar, Mutex, MutexGuard};
use shuttle::thread;

use super::board::{Rows, Signal};
use crate::protocol::area::{Reply, Response};
use crate::protocol::caller::errno::EAGAIN;
use crate::protocol::caller::{Caller, Command, Socket};
use crate::protocol::{Errno, MAX_MESSAGE, Request, Ticket, code};
use crate::shared_memory::SharedArea;
use crate::ucma::tests::{CHANNEL, device};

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

struct World {
    queues: Mutex<Queues>,
    changed: Condvar,
    area: SharedArea,
}

impl World {
    fn change<T>(&self, change: impl FnOnce(&mut Queues) -> T) -> T {
        let result = change(&mut self.queues.lock().unwrap());
        self.changed.notify_all();
        result
    }

    fn wait_until(&self, is_ready: impl Fn(&Queues) -> bool) -> MutexGuard<'_, Queues> {
        self.changed.wait_while(self.queues.lock().unwrap(), |queues| !is_ready(queues)).unwrap()
    }

    fn serve(&self) {
        let (mut device, mut signal, mut rows) = (device(), Signal::default(), Rows::default());
        loop {
            let Some(message) =
                self.wait_until(|it| it.is_closed || !it.requests.is_empty()).requests.pop_front()
            else {
                return;
            };
            let (request, ticket) = Request::decode(&message).unwrap();
            let result = match request {
                Request::Write { command, option } => device.write(CHANNEL, command, option),
                _ => Ok(Vec::new()),
            };
            device
                .take_updates()
                .into_iter()
                .for_each(|update| rows.apply(self.area.get(), update));
            let (raised, stale_signal) =
                signal.after_call(device.has_events(CHANNEL), request, &result);
            self.change(|queues| {
                queues.signals.extend(raised);
                if raised.is_some() && queues.sleepers > 0 {
                    (queues.sleepers, queues.wake_ups) = (queues.sleepers - 1, queues.wake_ups + 1);
                }
            });
            let result =
                result.map(|bytes| Response::new(&bytes)).map_err(|errno| errno.raw_os_error());
            self.change(|_| self.area.get().put_reply(ticket, &Reply { result, stale_signal }));
        }
    }

    fn write(&self, code: u32, words: &[u32], blocks: bool) -> Result<u32, Errno> {
        let lengths = [words.len() as u16 * 4, 512].map(u16::to_ne_bytes);
        let bytes =
            [&code.to_ne_bytes()[..], lengths.as_flattened(), zerocopy::IntoBytes::as_bytes(words)]
                .concat();
        let caller = Caller {
            socket: Descriptor { world: self, blocks },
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

struct Descriptor<'a> {
    world: &'a World,
    blocks: bool,
}

impl Socket for Descriptor<'_> {
    fn send(&self, request: Request<'_>, ticket: Ticket) -> Result<(), Errno> {
        self.world.change(|queues| {
            queues.requests.push_back(request.encode(ticket, &mut [0; MAX_MESSAGE]).to_vec())
        });
        Ok(())
    }

    fn sleep(&self, word: &AtomicU32, value: u32) -> Result<(), Errno> {
        drop(self.world.wait_until(|_| word.load(Relaxed) != value));
        Ok(())
    }

    fn await_signal(&self) -> Result<(), Errno> {
        let mut queues = self.world.queues.lock().unwrap();
        while self.blocks && queues.signals.is_empty() {
            queues.sleepers += 1;
            queues = self.world.changed.wait_while(queues, |it| it.wake_ups == 0).unwrap();
            queues.wake_ups -= 1;
        }
        queues.signals.front().map(drop).ok_or(EAGAIN)
    }

    fn has_signal(&self) -> bool {
        self.world.is_readable()
    }

    fn take_signal(&self) -> Option<u64> {
        self.world.change(|queues| queues.signals.pop_front())
    }

    fn process(&self) -> u32 {
        1
    }

    fn has_died(&self, _: u32) -> bool {
        false
    }
}

/// Runs `threads` against a server, and gives `check` what they returned. A lost wake-up is a deadlock.
fn explore(threads: &'static [fn(&World) -> u32], check: fn(&World, Vec<u32>)) {
    let run = move || {
        let world = Arc::new(World {
            queues: Mutex::default(),
            changed: Condvar::new(),
            area: SharedArea::new().unwrap(),
        });
        let start = |work: fn(&World) -> u32| {
            let world = Arc::clone(&world);
            thread::spawn(move || work(&world))
        };
        let server = start(|world| {
            world.serve();
            0
        });
        let threads: Vec<_> = threads.iter().copied().map(start).collect();
        check(&world, threads.into_iter().map(|thread| thread.join().unwrap()).collect());
        world.change(|queues| queues.is_closed = true);
        server.join().unwrap();
    };
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 18;
    shuttle::Runner::new(shuttle::scheduler::PctScheduler::new_from_seed(1, 6, 3000), config)
        .run(run);
}

#[test]
fn each_event_reaches_one_waiter_and_then_the_channel_is_quiet() {
    const WAIT: fn(&World) -> u32 = |world| world.event(true).unwrap();
    explore(
        &[WAIT, WAIT, WAIT, World::make_event, World::make_event, World::make_event],
        |world, mut ids| {
            ids.sort_unstable();
            assert_eq!(ids, [1, 1, 2, 2, 3, 3]);
            assert!(!world.is_readable());
        },
    );
}

#[test]
fn after_any_race_the_channel_is_readable_exactly_while_events_wait() {
    const POLL: fn(&World) -> u32 = |world| world.event(false).is_ok().into();
    // It gives 1 if the event went with its ID, and so was not taken.
    const DESTROY: fn(&World) -> u32 =
        |world| 1 - world.write(code::DESTROY_ID, &[0, 0, world.make_event(), 0], true).unwrap();
    explore(&[POLL, POLL, DESTROY, World::make_event, World::make_event], |world, results| {
        for _ in 0..3 - results[..3].iter().sum::<u32>() {
            assert!(world.is_readable());
            world.event(false).unwrap();
        }
        assert!(!world.is_readable());
    });
}
