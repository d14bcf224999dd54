//! The direct path's threads and the server, switched before any access to their shared memory. To
//! the server, a thread that has been switched out is one that has been stopped.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use rdma_qp::Status;
use shuttle::thread;

use super::{ERROR_STATE, Link};
use crate::abi::direct::Carried;
use crate::abi::protocol::Deed;
use crate::abi::ring::{Arming, Place};
use crate::abi::word::schedule::{STEP, Unbroken};
use crate::abi::work::opcode;
use crate::memory::{EventQueue, Memory, ThreadState};
use crate::ucma::abi::qp_type::RC;
use crate::verbs::Command;
use crate::verbs::rig::{Programs, Qp, Work};

const MESSAGES: u64 = 2;

type Job = Box<dyn FnOnce()>;

thread_local! {
    /// The scheduler's threads all run on one of the system's, so their jobs need not be `Send`.
    static JOBS: RefCell<Vec<Job>> = const { RefCell::new(Vec::new()) };
}

fn run_together(jobs: Vec<Job>) {
    let start = |_| thread::spawn(|| JOBS.with_borrow_mut(Vec::pop).unwrap()());
    let count = jobs.len();
    JOBS.set(jobs);
    STEP.set(Some(|| thread::sleep(Duration::ZERO)));
    let threads: Vec<_> = (0..count).map(start).collect();
    for thread in threads {
        thread.join().unwrap();
    }
    STEP.set(None);
}

/// Two senders of the first program, whose peers in the second share a receive queue and a CQ.
struct Scene {
    link: RefCell<Link>,
    programs: Programs,
    senders: [Qp; 2],
    receiver: Qp,
    /// What each sender's doorbell has left to do.
    left: RefCell<Vec<(Qp, Carried)>>,
}

impl Scene {
    /// The senders have their messages in their rings, and the receiver has room for all.
    fn new() -> Rc<Self> {
        let mut link = Link::new(true);
        let ([own_cq, cq], srq) = (link.qps.map(|qp| qp.cq), link.rig.srq(1, 7).ok());
        let pairs = [(); 2].map(|()| {
            [link.rig.qp(0, RC, own_cq, None).unwrap(), link.rig.qp(1, RC, cq, srq).unwrap()]
        });
        for [sender, receiver] in pairs {
            link.rig
                .aim(receiver, RC, sender.qpn)
                .and_then(|()| link.rig.aim(sender, RC, receiver.qpn))
                .unwrap();
            for id in 0..MESSAGES {
                assert!(link.rig.programs.write_send(
                    sender,
                    &Work { id, ..link.work(opcode::SEND, 0, 10 + id as u32) }
                ));
            }
        }
        for id in 0..2 * MESSAGES + 1 {
            assert!(link.rig.programs.post_receive(pairs[0][1], id, &[link.sge(1, id * 100, 100)]));
        }
        let programs = link.rig.programs.clone();
        Rc::new(Self {
            link: link.into(),
            programs,
            senders: pairs.map(|[sender, _]| sender),
            receiver: pairs[0][1],
            left: RefCell::default(),
        })
    }

    fn sending(self: &Rc<Self>, index: usize) -> Job {
        let scene = Rc::clone(self);
        Box::new(move || {
            let carried = scene.programs.carry(scene.senders[index]);
            scene.left.borrow_mut().push((scene.senders[index], carried));
        })
    }

    fn finish(&self) {
        let rig = &mut self.link.borrow_mut().rig;
        for (qp, carried) in self.left.take() {
            rig.finish(qp, carried).unwrap();
        }
        rig.wait(Duration::from_secs(1));
    }

    fn received_bytes(&self) -> Vec<u8> {
        self.programs.0[1].memory.bytes.borrow().clone()
    }

    /// Each message has come once, whole and in order, and has completed at its sender.
    fn assert_all_arrived(&self) {
        let (received, sent, bytes) = (
            self.programs.poll(self.receiver),
            self.programs.poll(self.senders[0]),
            self.received_bytes(),
        );
        assert_eq!((received.len(), sent.len()), (2 * MESSAGES as usize, 2 * MESSAGES as usize));
        for completion in &received {
            let own = &bytes[completion.id as usize * 100..][..completion.len as usize];
            assert!(completion.status == 0 && own.iter().all(|byte| *byte == b'x'), "{received:?}");
        }
        for sender in self.senders {
            let lens = received
                .iter()
                .filter(|it| it.qpn == sender.qpn + 1)
                .map(|it| u64::from(it.len) - 10);
            let ids =
                sent.iter().filter(|it| it.qpn == sender.qpn && it.status == 0).map(|it| it.id);
            assert!(lens.eq(0..MESSAGES) && ids.eq(0..MESSAGES), "{sent:?} {received:?}");
        }
        assert!((0..2 * MESSAGES).all(|id| received.iter().any(|it| it.id == id)), "{received:?}");
    }
}

/// Runs both senders beside `meddle`, and then `check`.
fn explore(meddle: fn(&Scene), check: fn(&Scene)) {
    let run = move || {
        let scene = Scene::new();
        let meddled = Rc::clone(&scene);
        run_together(vec![scene.sending(0), scene.sending(1), Box::new(move || meddle(&meddled))]);
        scene.finish();
        check(&scene);
    };
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 18;
    shuttle::Runner::new(
        shuttle::scheduler::PctScheduler::new_from_seed(1, 5, 500),
        config.clone(),
    )
    .run(run);
    shuttle::Runner::new(shuttle::scheduler::RandomScheduler::new_from_seed(1, 200), config)
        .run(run);
}

#[test]
fn a_recall_at_any_moment_loses_and_repeats_nothing() {
    explore(
        |scene| scene.link.borrow_mut().rig.verbs.allow_direct_path(false),
        Scene::assert_all_arrived,
    );
}

#[test]
fn the_server_delivers_to_the_same_cq_meanwhile() {
    let send_by_packets = |scene: &Scene| {
        let mut link = scene.link.borrow_mut();
        let (qp, work) = (link.qps[0], Work { flags: 0, ..link.work(opcode::SEND, 0, 1) });
        link.receive(4000, 8);
        link.rig.programs.write_send(qp, &work);
        link.rig.call(0, Command::PostSend(qp.handle)).unwrap();
    };
    explore(send_by_packets, |scene| {
        let mut ids: Vec<_> =
            scene.programs.poll(scene.receiver).iter().map(|it| (it.id, it.status)).collect();
        ids.sort_unstable();
        assert_eq!(ids, [0, 1, 2, 3, 4000].map(|id| (id, 0)));
    });
}

#[test]
fn a_completion_is_found_after_arming_or_raises_an_event() {
    thread_local!(static FOUND: Cell<u32> = const { Cell::new(0) });
    let arm = |scene: &Scene| {
        let (program, cq) = (&scene.programs.0[1], scene.receiver.cq);
        let ring = program.ring(Place(program.directory().cqs[cq as usize].get()));
        if !ring.header.producer.arm(Arming::Any) {
            scene.link.borrow_mut().rig.call(1, Command::ArmCq(cq, Arming::Any)).unwrap();
        }
        FOUND.set(ring.count());
    };
    explore(arm, |scene| {
        let events = scene.programs.0[1].channel.take_unread().len() / 8;
        assert!(
            events == 1 || (events == 0 && u64::from(FOUND.get()) == 2 * MESSAGES),
            "{events} events"
        );
        scene.assert_all_arrived();
    });
}

#[test]
fn no_byte_lands_after_a_deregistration_an_unmapping_or_a_change_of_state() {
    thread_local!(static AT_RETURN: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
    fn deregister(scene: &Scene) {
        scene.link.borrow_mut().rig.call(1, Command::Deregister(0)).unwrap();
        AT_RETURN.set(scene.received_bytes());
    }
    fn unmap(scene: &Scene) {
        let process = scene.programs.0[1].memory.number();
        scene
            .link
            .borrow_mut()
            .rig
            .verbs
            .tell(1, Deed::Unmaps { process, start: 0, len: 4096, registrations: u64::MAX })
            .unwrap();
        AT_RETURN.set(scene.received_bytes());
    }
    fn fail(scene: &Scene) {
        for handle in [scene.receiver.handle, scene.receiver.handle + 1] {
            scene
                .link
                .borrow_mut()
                .rig
                .modify(Qp { handle, ..scene.receiver }, ERROR_STATE, 0, 0)
                .unwrap();
        }
        AT_RETURN.set(scene.received_bytes());
    }
    for meddle in [deregister, unmap, fail] {
        explore(meddle, |scene| {
            assert!(scene.received_bytes() == AT_RETURN.take(), "a byte has landed late");
            assert_eq!(scene.programs.poll(scene.senders[0]).len() as u64, 2 * MESSAGES);
        });
    }
}

#[test]
fn a_sender_that_is_stopped_or_killed_at_any_step_holds_up_no_other() {
    thread_local! {
        static STEPS_LEFT: Cell<u32> = const { Cell::new(0) };
        static AT_STOP: RefCell<Option<Job>> = const { RefCell::new(None) };
    }
    for (steps, state) in
        (0..).flat_map(|steps| [(steps, ThreadState::Halted), (steps, ThreadState::Gone)])
    {
        let scene = Scene::new();
        let stopped = Rc::clone(&scene);
        STEPS_LEFT.set(steps);
        AT_STOP.set(Some(Box::new(move || {
            let _whole = Unbroken::new();
            stopped.link.borrow().rig.threads.set(state);
            if state == ThreadState::Gone {
                stopped.link.borrow_mut().rig.verbs.allow_direct_path(false);
            }
            // The other sender is of another process, so it does not complete on the same CQ.
            let mut link = stopped.link.borrow_mut();
            let (qp, work) = (link.qps[0], Work { flags: 0, ..link.work(opcode::SEND, 0, 1) });
            link.receive(4000, 8);
            link.rig.post(qp, &work).unwrap();
            let received = stopped.programs.poll(stopped.receiver);
            assert!(
                received.iter().any(|it| (it.id, it.status) == (4000, Status::Success as u32)),
                "at step {steps}"
            );
        })));
        STEP.set(Some(|| {
            if STEPS_LEFT.replace(STEPS_LEFT.get().wrapping_sub(1)) == 0 {
                AT_STOP.take().unwrap()();
            }
        }));
        scene.sending(0)();
        STEP.set(None);
        if AT_STOP.take().is_some() {
            return assert!(steps > 100, "the sender made only {steps} steps");
        }
    }
}
