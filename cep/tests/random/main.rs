//! Random calls and faults on the simulated network.

mod keepalive;
mod world;

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rdma_cep::mad::Kind;
use rdma_cep::sim::Faults;
use rdma_cep::{Config, Counter, EventKind, Outcome};

use crate::world::{Call, World};

const HOSTS: usize = 3;

#[derive(Debug, Clone)]
enum Step {
    Connect(usize, usize, Option<u16>),
    Call(usize, Call),
    /// Lets this many milliseconds pass. If `true`, the applications answer what comes.
    Run(u16, bool),
    Partition(usize, usize, bool),
    Restart(usize),
    Shrink(usize),
}

fn steps(network_fails: bool) -> impl Strategy<Value = Vec<Step>> {
    let calls = prop::sample::select(Call::ALL);
    let step = prop_oneof![
        5 => (0..HOSTS, 0..HOSTS, any::<Option<u16>>()).prop_map(|(from, to, timeout)| Step::Connect(from, to, timeout)),
        12 => (any::<usize>(), calls).prop_map(|(which, call)| Step::Call(which, call)),
        8 => (prop_oneof![0..50u16, 0..12_000u16], any::<bool>()).prop_map(|(time, answers)| Step::Run(time, answers)),
        1 => (0..HOSTS, 0..HOSTS, any::<bool>()).prop_map(|(a, b, cut)| Step::Partition(a, b, cut)),
        1 => (0..HOSTS).prop_map(Step::Restart),
        2 => (0..HOSTS).prop_map(Step::Shrink),
    ];
    let allowed =
        move |step: &Step| network_fails || !matches!(step, Step::Partition(..) | Step::Restart(_));
    prop::collection::vec(step, 1..120)
        .prop_map(move |steps| steps.into_iter().filter(allowed).collect())
}

fn answer(kind: EventKind) -> Option<Call> {
    match kind {
        EventKind::Request => Some(Call::Accept),
        EventKind::Reply => Some(Call::Confirm),
        EventKind::PathProposed => Some(Call::AnswerPath),
        _ => None,
    }
}

fn play(world: &mut World, steps: Vec<Step>) {
    let millis = |time: u16| Duration::from_millis(time.into());
    for step in steps {
        match step {
            Step::Connect(from, to, timeout) => world.connect(from, to, timeout.map(millis)),
            Step::Call(which, call) => {
                world.pick(which).into_iter().for_each(|cep| world.call(cep, call))
            }
            Step::Partition(a, b, cut) => {
                world.network.set_partitioned(world.hosts[a], world.hosts[b], cut)
            }
            Step::Restart(host) => world.restart(world.hosts[host]),
            Step::Shrink(host) => world.network.manager_mut(world.hosts[host]).shrink_to_fit(),
            Step::Run(time, answers) => {
                let until = world.network.now() + millis(time);
                while let Some((host, event)) = world.network.next_event_until(until) {
                    world.observe(host, event);
                    answer(event.kind)
                        .filter(|_| answers)
                        .into_iter()
                        .for_each(|call| world.call((host, event.cid), call));
                }
            }
        }
    }
    world.finish();
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_invariants_hold_under_any_calls_and_faults(
        seed: u64,
        tight: bool,
        loss in 0.0..0.5,
        jitter in prop_oneof![0..10u64, 0..10_000u64],
        steps in steps(true),
    ) {
        let mut config = Config::default();
        if tight {
            (config.window, config.backlog, config.max_half_open, config.max_timewait) = (1, 2, 3, 1);
            (config.max_queued_events, config.max_queued_datagrams, config.max_timers_per_call) = (2, 2, 1);
            config.backoff = Some(Duration::from_secs(30));
        }
        let faults = Faults::new().loss(loss).duplication(0.2).jitter(Duration::from_millis(jitter));
        play(&mut World::new(seed, HOSTS, &config, faults), steps);
    }

    #[test]
    fn on_a_lossless_network_all_that_is_sent_is_received(seed: u64, steps in steps(false)) {
        let mut world = World::new(seed, HOSTS, &Config::default(), Faults::new());
        play(&mut world, steps);
        for &kind in Kind::ALL {
            prop_assert_eq!(world.total(Counter::Tx(kind)), world.total(Counter::Rx(kind)));
        }
    }
}

#[test]
fn a_hundred_thousand_connections_survive_loss_duplication_and_reordering() {
    const CONNECTIONS: usize = 100_000;
    let faults = Faults::new().loss(0.2).duplication(0.1).jitter(Duration::from_millis(50));
    let mut world = World::new(1, 8, &Config::default(), faults);
    let mut started = 0;
    let mut start = |world: &mut World| {
        if started < CONNECTIONS {
            world.connect(started % 8, started / 8 % 8, None);
            started += 1;
        }
    };
    (0..2000).for_each(|_| start(&mut world));
    let (mut replies, mut closed) = (0, 0);
    while let Some((host, event)) = world.network.next_event() {
        world.observe(host, event);
        let calls: &[Call] = match event.kind {
            EventKind::Request => &[Call::Accept],
            EventKind::Reply => &[Call::Confirm],
            // Both sides close, so that many DREQs cross.
            EventKind::Established => &[Call::Disconnect],
            EventKind::Ended(_) => &[Call::Disconnect, Call::Destroy],
            _ => &[],
        };
        calls.iter().for_each(|&call| world.call((host, event.cid), call));
        closed += usize::from(event.kind == EventKind::Ended(Outcome::Disconnected));
        if event.kind == EventKind::Reply {
            replies += 1;
            start(&mut world);
        }
    }
    world.finish();
    assert_eq!((replies, closed), (CONNECTIONS, 2 * CONNECTIONS));
    assert!(world.agreed > CONNECTIONS / 4 && world.total(Counter::Retry(Kind::Req)) > 10_000);
}

#[test]
fn a_run_is_repeatable_and_can_be_captured() {
    let capture = || {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut world = World::new(
            5,
            2,
            &Config::default(),
            Faults::new().loss(0.3).jitter(Duration::from_secs(1)),
        );
        world.network.start_capture(file.reopen().unwrap());
        play(&mut world, vec![Step::Connect(0, 1, None), Step::Run(60_000, true)]);
        world.network.finish_capture().unwrap();
        let sent: u64 = Kind::ALL.iter().map(|&kind| world.total(Counter::Tx(kind))).sum();
        let bytes = std::fs::read(file).unwrap();
        assert_eq!(bytes.len() as u64, 24 + sent * (16 + 308));
        bytes
    };
    assert_eq!(capture(), capture());
}

#[test]
fn even_a_small_jitter_reorders() {
    let mut world =
        World::new(1, 2, &Config::default(), Faults::new().jitter(Duration::from_micros(5)));
    (0..20).for_each(|_| world.connect(0, 1, None));
    let offered = |_| {
        let (host, event) = world.network.next_event().unwrap();
        world
            .network
            .manager_mut(host)
            .qp_attrs(event.cid, rdma_cep::QpStage::ReadyToReceive)
            .unwrap()
            .dest_qp_num
    };
    assert!(!(0..20).map(offered).collect::<Vec<_>>().is_sorted());
}
