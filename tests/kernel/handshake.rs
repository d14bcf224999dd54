//! The protocol's ordinary paths, in both roles.

use rdma_cep::mad::{Gid, Kind};
use rdma_cep_tests::lab::{Line, eventually};

use crate::Scene;
use crate::meeting::{Meeting, Role, Via, fresh_qpn, pattern};

fn depths(line: &Line) -> [&str; 2] {
    [line.get("initiator_depth"), line.get("responder_resources")]
}

pub(crate) fn active_side_disconnects(mut m: Meeting) {
    let qpns = [fresh_qpn(), fresh_qpn()];
    m.listen();
    // The active side offers to serve 4 reads and to make 5, and the passive side grants 2 and 3.
    assert_eq!(depths(&m.request(qpns[0])), ["4", "5"]);
    assert_eq!(depths(&m.reply(qpns[1])), ["2", "3"]);
    m.confirm();

    // One of these is from rdma_init_qp_attr.
    let (active, passive) =
        (m.active.say("attrs").expect("attrs"), m.passive.say("attrs").expect("attrs"));
    for same in ["remote_reads", "flow_label", "mtu", "min_rnr_timer", "retry_cnt", "timeout"] {
        assert_eq!(active.get(same), passive.get(same), "{same}");
    }
    for (sender, recipient, peer) in [(&active, &passive, 1), (&passive, &active, 0)] {
        assert_eq!(sender.get("sq_psn"), recipient.get("rq_psn"));
        assert_eq!(sender.get("max_rd_atomic"), recipient.get("max_dest_rd_atomic"));
        assert_eq!(sender.get("dest_qpn"), qpns[peer].to_string());
        assert_eq!(sender.get("dgid"), Gid::from(m.ips[peer]).to_string());
    }
    assert_eq!(
        [active.get("rnr_retry"), passive.get("rnr_retry"), active.get("retry_cnt")],
        ["4", "5", "6"]
    );

    m.active.say("disconnect");
    m.expect_disconnected();
}

pub(crate) fn passive_side_disconnects(mut m: Meeting) {
    m.listen();
    m.establish(fresh_qpn());
    m.passive.say("disconnect");
    m.expect_disconnected();
}

pub(crate) fn request_is_rejected(mut m: Meeting) {
    m.listen();
    m.request(fresh_qpn());
    m.passive.say(&format!("reject {}", pattern(148, 0x20)));
    let rejected = m.active.expect("rejected");
    assert_eq!([rejected.get("reason"), rejected.get("pdata")], ["28", &pattern(148, 0x20)]);
}

pub(crate) fn reply_is_rejected(mut m: Meeting) {
    m.listen();
    m.request(fresh_qpn());
    m.reply(fresh_qpn());
    m.active.say(&format!("reject {}", pattern(148, 0x20)));
    let rejected = m.passive.expect("rejected");
    assert_eq!([rejected.get("reason"), rejected.get("pdata")], ["28", &pattern(148, 0x20)]);
}

pub(crate) fn no_listener(mut m: Meeting) {
    m.connect(fresh_qpn());
    assert_eq!(m.active.expect("rejected").get("reason"), "8");
}

pub(crate) fn slow_accept_draws_an_mra(mut m: Meeting) {
    m.listen();
    m.request(fresh_qpn());
    let counter = if m.role == Role::Active { "rx.mra" } else { "tx.mra" };
    m.ours().say(&format!("await {counter}")).expect("counted");
    m.reply(fresh_qpn());
    m.confirm();
    m.active.say("disconnect");
    m.expect_disconnected();
}

pub(crate) fn lookup(mut m: Meeting) {
    let (address, qpn) = (m.address(), fresh_qpn());
    let resolve = format!("resolve {address} 0 {}", pattern(180, 0x11));
    assert_eq!(m.active.say(&resolve).expect("unresolved").get("reason"), "1");

    m.passive.say(&format!("listen_lookups {address}")).expect("listening");
    m.active.say(&resolve);
    assert_eq!(m.passive.expect("request").get("pdata"), pattern(180, 0x11));
    m.passive.say(&format!("answer {qpn} {}", pattern(136, 0x22)));
    let resolved = m.active.expect("resolved");
    assert_eq!(
        [resolved.get("qpn"), resolved.get("qkey")],
        [qpn, 0x0123_4567].map(|number| number.to_string())
    );
    assert_eq!(resolved.get("pdata"), pattern(136, 0x22));

    m.active.say(&resolve);
    m.passive.expect("request");
    m.passive.say("reject");
    assert_eq!(m.active.expect("unresolved").get("reason"), "2");
}

pub(crate) fn stale_connection(mut m: Meeting) {
    let qpn = fresh_qpn();
    m.listen();
    m.establish(qpn);
    m.connect(qpn);
    let mut heard = [m.active.line(), m.active.line()];
    heard.sort_by(|a, b| a.word().cmp(b.word()));
    assert_eq!(
        [heard[0].word(), heard[1].word(), heard[1].get("reason")],
        ["disconnected", "rejected", "10"]
    );
    m.passive.expect("disconnected");
}

pub(crate) fn counters_match_sysfs(scene: Scene) {
    for role in [Role::Active, Role::Passive] {
        // Linux counts its answer to a repeat as two messages.
        compare_counters(Meeting::with_flags(scene, Via::Udp4, role, "--no-early-repeats"));
    }
}

fn compare_counters(mut m: Meeting) {
    let kernel = m.scene.kernel;
    let names: Vec<_> = Kind::ALL.iter().map(|kind| kind.name().to_lowercase()).collect();
    let sysfs = || -> Vec<i64> {
        let files = format!(
            "cat /sys/class/infiniband/rxe0/ports/1/cm_{{rx,tx}}_msgs/{{{}}}",
            names.join(",")
        );
        kernel.run(&files).lines().map(|line| line.parse().unwrap()).collect()
    };
    let before = sysfs();

    m.connect(fresh_qpn());
    m.active.expect("rejected");
    m.listen();
    for _ in 0..3 {
        m.establish(fresh_qpn());
        m.active.say("disconnect");
        m.expect_disconnected();
    }
    let ours = m.ours().say("counters").expect("counters");
    let opposite =
        ["tx", "rx"].iter().flat_map(|way| names.iter().map(move |name| format!("{way}.{name}")));
    let ours: Vec<i64> = opposite.map(|name| ours.get(&name).parse().unwrap()).collect();
    assert!(ours.iter().sum::<i64>() >= 17);
    // Linux counts a message once its send has completed.
    eventually(&format!("the kernel to count {ours:?}"), || {
        sysfs()
            .iter()
            .zip(&before)
            .map(|(now, before)| now - before)
            .eq(ours.iter().copied())
            .then_some(())
    });
}
