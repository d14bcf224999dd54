//! Interoperation with real kernels. `tests/run` sets the lab up and runs these.

mod bindings;
mod card;
mod designs;
mod faults;
mod handshake;
mod hosts;
mod meeting;
mod network;
mod programs;
mod serve;
mod soft;
mod umad;

use std::sync::OnceLock;

use libtest_mimic::{Arguments, Trial};
use rdma_cep_tests::lab::{self, Host, Lab};

use crate::meeting::{Meeting, Role, Via};

static LAB: OnceLock<Lab> = OnceLock::new();

/// Where a case runs.
#[derive(Clone, Copy)]
struct Scene {
    host: &'static Host,
    /// The guest whose CM is under test. It has `ib_cm` loaded.
    kernel: &'static Host,
    /// Another guest, for the cases that put us on umad.
    other: &'static Host,
}

impl Scene {
    /// The guests boot for the first case, and serve all of them.
    fn of_guest(index: usize) -> Self {
        let lab = LAB.get_or_init(|| {
            let boot = || Lab::boot(&lab::cache().expect("skipped cases do not run"));
            // Without a lab, every other case would only fail in the same way.
            std::panic::catch_unwind(boot).unwrap_or_else(|_| std::process::exit(101))
        });
        let scene = Self {
            host: &lab.host,
            kernel: &lab.guests[index],
            other: &lab.guests[(index + 1) % lab.guests.len()],
        };
        scene.kernel.set_kernel_cm(true);
        scene
    }
}

/// A case's name beside its function.
macro_rules! cases {
    ($type:ty: $($module:ident::$case:ident),* $(,)?) => {
        [$((stringify!($case), $module::$case as fn($type))),*]
    };
}

fn trials(index: usize, kernel: &str, newest: bool) -> Vec<Trial> {
    let everywhere = cases![Meeting:
        handshake::active_side_disconnects,
        handshake::passive_side_disconnects,
        handshake::request_is_rejected,
        handshake::reply_is_rejected,
        handshake::no_listener,
        handshake::slow_accept_draws_an_mra,
        handshake::lookup,
        handshake::stale_connection,
    ];
    // These wait for Linux's repeats, which come 4.6 s apart.
    let slow = cases![Meeting: faults::each_message_is_dropped_once, faults::two_hundred_connections_under_loss];
    let programs = cases![Scene:
        network::soft_rping_meets_the_stock_one,
        designs::our_verdict_on_each_defect_is_what_linux_does,
        handshake::counters_match_sysfs,
        programs::an_ordinary_user_reaches_rping,
        programs::check_passes,
        programs::check_passes_linuxs_client,
        programs::offloaded_batches_are_accepted,
        serve::rping_runs_on_us,
        umad::our_rping_meets_the_stock_one,
        umad::errors_name_their_cause,
        umad::an_unreachable_peer_delays_no_other,
        umad::equal_tids_are_all_sent,
        umad::removal_of_the_device_is_reported,
    ];
    let once = cases![Scene:
        network::soft_rping_survives_loss,
        network::a_loop_that_owns_the_socket_serves_rping,
        network::every_message_has_the_traffic_class,
        network::the_keepalive_tells_a_live_guest_from_a_lost_one,
        network::a_path_mtu_that_the_link_cannot_carry_is_refused,
        designs::the_nvme_example_writes_a_block_and_reads_it_back,
        designs::a_python_device_meets_the_stock_rping,
        programs::cmtime_completes,
        programs::dtestcm_completes_over_cma,
        programs::dtestcm_completes_over_scm,
        programs::the_socket_cm_moves_data_beside_ib_cm,
        programs::unreachable_peers_delay_no_other,
        programs::the_examples_run,
        bindings::firmware_connects_and_accepts,
        bindings::firmware_on_lwip_connects_and_accepts_also_after_a_reboot,
        card::rping_reaches_a_card_in_both_roles_also_on_a_vlan,
        card::a_card_on_a_tap_is_found_over_ipv6_and_through_a_gateway,
        bindings::the_python_client_reaches_linux,
        serve::our_answers_are_the_kernels,
        serve::stock_programs_run_on_us,
        serve::two_programs_on_one_host_connect,
        serve::a_killed_program_takes_only_its_own_connections,
        serve::rdma_cores_own_tests_pass,
        serve::perftest_and_udapl_run_on_us,
        soft::stock_programs_reach_linux,
        soft::stock_programs_survive_loss,
        soft::our_verbs_answers_are_soft_roces,
        soft::a_port_that_goes_down_and_returns_gives_soft_roces_events,
        soft::faults_show_the_events_that_linux_would,
        hosts::routes_neighbours_and_ports_are_as_with_the_kernel,
        hosts::ib_cm_loads_beside_us_and_keeps_to_the_other_ports,
        hosts::the_unit_starts_before_its_dependent_and_survives_a_restart,
    ];

    let mut trials = Vec::new();
    let mut add = |name: String, case: Box<dyn FnOnce(Scene) + Send>| {
        trials.push(Trial::test(format!("{kernel}::{name}"), move || {
            case(Scene::of_guest(index));
            Ok(())
        }));
    };
    for via in [Via::Udp4, Via::Udp6, Via::Umad] {
        let extra = slow.iter().filter(|_| newest && via == Via::Udp4);
        for &(name, case) in everywhere.iter().chain(extra) {
            for role in [Role::Active, Role::Passive] {
                let name = format!("{via:?}::we_are_{role:?}::{name}").to_lowercase();
                add(name, Box::new(move |scene| case(Meeting::new(scene, via, role))));
            }
        }
    }
    let early = faults::early_repeats_end_no_connection_and_raise_no_second_request;
    add(
        "early_repeats_harm_nothing".into(),
        Box::new(move |scene| early(Meeting::new(scene, Via::Udp4, Role::Active))),
    );
    for &(name, case) in programs.iter().chain(once.iter().filter(|_| newest)) {
        add(name.into(), Box::new(case));
    }
    trials
}

fn main() {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    let trials = match lab::cache() {
        Some(cache) => {
            lab::isolate();
            let kernels = lab::kernels(&cache);
            let of_kernel = |(index, (name, _)): (_, &(String, _))| {
                trials(index, name, index + 1 == kernels.len())
            };
            kernels.iter().enumerate().flat_map(of_kernel).collect()
        }
        None => {
            eprintln!("skipped: the kernel tests need the lab, which tests/run sets up");
            vec![Trial::test("kernel_lab", || Err("run tests/run".into())).with_ignored_flag(true)]
        }
    };
    let conclusion = libtest_mimic::run(&arguments, trials);
    if let Some(lab) = LAB.get().filter(|_| !conclusion.has_failed()) {
        lab.discard_evidence();
    }
    conclusion.exit();
}
