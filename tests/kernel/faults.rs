//! Losses between us and a kernel.

use rdma_cep_tests::lab::Process;

use crate::meeting::{Meeting, fresh_qpn};

/// Reads on to the line `word`. Our side also says when it drops something, which is counted.
fn expect(process: &mut Process, word: &str, drops: &mut usize) {
    loop {
        let line = process.line();
        match line.word() {
            "dropped" => *drops += 1,
            heard => {
                return assert!(
                    heard == word && !line.0.contains("reason=-"),
                    "expected {word}: {line:?}"
                );
            }
        }
    }
}

pub(crate) fn each_message_is_dropped_once(mut m: Meeting) {
    m.listen();
    for message in ["REQ", "REP", "RTU", "DREQ", "DREP"] {
        let mut drops = 0;
        m.ours().say(&format!("drop {message}")).expect("ready");
        m.connect(fresh_qpn());
        expect(&mut m.passive, "request", &mut drops);
        m.passive.say(&format!("accept {}", fresh_qpn()));
        expect(&mut m.active, "reply", &mut drops);
        expect(m.active.say("confirm"), "established", &mut drops);
        expect(&mut m.passive, "established", &mut drops);
        expect(m.active.say("disconnect"), "disconnected", &mut drops);
        expect(&mut m.passive, "disconnected", &mut drops);
        expect(m.ours().say("lose 0"), "ready", &mut drops);
        assert_eq!(drops, 1, "{message}");
    }
    assert_eq!(m.ours().say("counters").expect("counters").get("timeout.dreq"), "0");
}

pub(crate) fn two_hundred_connections_under_loss(mut m: Meeting) {
    m.ours().say("lose 20").expect("ready");
    m.active.say("auto 1");
    m.passive.say(&format!("auto {}", fresh_qpn()));
    m.listen();
    (fresh_qpn()..).take(200).for_each(|qpn| m.connect(qpn));
    for (side, begins) in [(&mut m.active, "reply"), (&mut m.passive, "request")] {
        let (mut begun, mut ended) = (0, 0);
        while ended < 200 {
            let line = side.line();
            assert!(
                [begins, "established", "disconnected"].contains(&line.word())
                    && line.get("reason") == "0",
                "{line:?}"
            );
            begun += usize::from(line.word() == begins);
            ended += usize::from(line.word() == "disconnected");
        }
        assert_eq!(begun, 200);
    }
    let counters = m.ours().say("counters").expect("counters");
    assert_eq!(counters.get("timeout.dreq"), "0");
    assert_ne!(
        [counters.get("retry.req"), counters.get("retry.rep")],
        ["0", "0"],
        "nothing was lost"
    );
}

/// Linux's application is slow on purpose, so that a REQ is repeated while Linux holds it.
pub(crate) fn early_repeats_end_no_connection_and_raise_no_second_request(mut m: Meeting) {
    m.listen();
    let pause = || std::thread::sleep(std::time::Duration::from_millis(1500));
    for is_slow in [false; 20].into_iter().chain([true]).chain([false; 20]).chain([true]) {
        m.connect(fresh_qpn());
        m.passive.expect("request");
        is_slow.then(pause);
        m.passive.say(&format!("accept {}", fresh_qpn()));
        m.active.expect("reply");
        m.active.say("confirm").expect("established");
        m.passive.expect("established");
        m.active.say("disconnect").expect("disconnected");
        m.passive.expect("disconnected");
    }
    let counters = m.ours().say("counters").expect("counters");
    assert!(counters.get("early_repeats") != "0" && counters.get("rx.rej") == "0", "{counters:?}");
}
