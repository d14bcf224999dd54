//! Unmodified librdmacm programs under `cepctl run`.

use std::fmt::Write;

use rdma_cep_tests::lab::{Host, Process, eventually};

use crate::Scene;
use crate::meeting::fresh_port;

pub(crate) const RUN: &str = "cepctl run --";

/// Gives the guest's port to a server.
fn serve(guest: &Host) -> Process {
    serve_with(guest, "")
}

pub(crate) fn serve_with(guest: &Host, options: &str) -> Process {
    guest.set_kernel_cm(false);
    let server =
        guest.spawn(&format!("exec cepctl serve --socket-mode 666 {options} >/tmp/serve.log"));
    eventually("the server", || (guest.spawn("cepctl status").finish().0 == 0).then_some(()));
    server
}

/// Two outputs must be the same, and have more than `lines`.
#[track_caller]
pub(crate) fn assert_as_linux(theirs: &str, ours: &str, lines: usize) {
    let mut differences = String::new();
    for (theirs, ours) in theirs.lines().zip(ours.lines()).filter(|(theirs, ours)| theirs != ours) {
        writeln!(differences, "- {theirs}\n+ {ours}").unwrap();
    }
    assert!(differences.is_empty(), "- Linux, + us\n{differences}");
    assert_eq!(ours.lines().count(), theirs.lines().count());
    assert!(ours.lines().count() > lines, "{ours}");
    ours.lines().filter(|line| line.starts_with("skipped")).for_each(|line| println!("{line}"));
}

/// The shim keeps rping from its race at exit, so only a program on Linux's own CM is excused.
#[track_caller]
pub(crate) fn succeed(program: &mut Process, is_on_us: bool) -> String {
    if is_on_us { program.succeed() } else { program.succeed_as_stock() }
}

fn await_our_listener(guest: &Host) {
    eventually("a listener", || guest.run("cepctl status").contains("listening").then_some(()));
}

/// Runs each pair of commands with us as the client, and then as the server. `TO` is the server's
/// address.
fn meet_in_both_roles(Scene { kernel, other, .. }: Scene, programs: &[(&str, &str)]) {
    let _server = serve(other);
    for (listen, connect) in programs {
        for (passive, active, [passive_run, active_run]) in
            [(kernel, other, ["", RUN]), (other, kernel, [RUN, ""])]
        {
            let at = |command: &str| command.replace("TO", &passive.ipv4.to_string());
            let mut listening = passive.spawn(&format!("exec {passive_run} {}", at(listen)));
            match passive_run {
                RUN => await_our_listener(passive),
                _ => eventually("a listener", || {
                    passive.run("rdma resource show cm_id").contains("LISTEN").then_some(())
                }),
            }
            succeed(&mut active.spawn(&format!("{active_run} {}", at(connect))), active_run == RUN);
            succeed(&mut listening, passive_run == RUN);
        }
    }
}

pub(crate) fn rping_runs_on_us(scene: Scene) {
    meet_in_both_roles(scene, &[("rping -s -a TO -C 5", "rping -c -a TO -C 5 -V")]);
}

pub(crate) fn stock_programs_run_on_us(scene: Scene) {
    let programs = [
        ("rping -s -a TO -C 5 -q", "rping -c -a TO -C 5 -V -q"),
        ("ucmatose -m", "ucmatose -s TO -m -t 104"),
        ("rdma_server", "rdma_client -s TO"),
        ("udaddy -b TO -C 2", "udaddy -s TO -C 2"),
        ("rstream -I 1 -C 20 -S 4000 -T v", "rstream -s TO -I 1 -C 20 -S 4000 -T v"),
    ];
    meet_in_both_roles(scene, &programs);
}

pub(crate) fn our_answers_are_the_kernels(Scene { kernel, .. }: Scene) {
    let script = format!("python3 /job/ucma_answers.py {} {}", kernel.ipv4, kernel.ipv6);
    let theirs = kernel.run(&format!("chmod 666 /dev/infiniband/rdma_cm && {script}"));
    let _server = serve(kernel);
    let ours = kernel.run(&format!("{RUN} {script}"));
    assert_as_linux(&theirs, &ours, 300);
}

pub(crate) fn two_programs_on_one_host_connect(Scene { other, .. }: Scene) {
    let _server = serve(other);
    let mut listening = other.spawn(&format!("{RUN} rping -s -C 2"));
    await_our_listener(other);
    other.run(&format!("{RUN} rping -c -a {} -C 2 -V", other.ipv4));
    listening.succeed();
}

pub(crate) fn a_killed_program_takes_only_its_own_connections(Scene { kernel, other, .. }: Scene) {
    let (_server, port) = (serve(other), fresh_port());
    let script = |case| format!("python3 /job/ucma_processes.py {case} {} {port}", kernel.ipv4);
    let mut peer = kernel.spawn(&script("count"));
    peer.expect("listening");
    let [mut victim, mut bystander] =
        [200, 5].map(|count| other.spawn(&format!("{RUN} {} {count}", script("hold"))));
    bystander.expect("holding");
    let established = || other.run("cepctl status").matches("established").count();
    let pid = victim.expect("holding").get("pid").to_owned();
    assert_eq!(established(), 205);

    other.run(&format!("kill -9 {pid}"));
    peer.until("disconnected 200.");
    assert_eq!(established(), 5);
    assert_eq!(bystander.say("").expect("still").get("readable"), "False");
    peer.until("disconnected 205.");
}

pub(crate) fn rdma_cores_own_tests_pass(Scene { kernel, .. }: Scene) {
    let _server = serve(kernel);
    let mut tests =
        kernel.spawn(&format!("LIMIT=140 {RUN} rdma-core-tests {} test_rdmacm", kernel.ipv4));
    let output = tests.succeed();
    assert_eq!(output.lines().filter(|line| line.starts_with("pass ")).count(), 10, "{output}");
}

pub(crate) fn perftest_and_udapl_run_on_us(Scene { kernel, other, .. }: Scene) {
    let _server = serve(other);
    crate::soft::meet_with_stock_programs(kernel, other, "ib_write_bw dtestcm");
}
