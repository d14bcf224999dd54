//! Many connections at once, over real sockets.

use rdma_cep::Config;
use rdma_cep_tests::storm::storm;

#[test]
fn ten_thousand_connects_at_once_need_no_retransmission() {
    // A busy machine can cause an early repeat, and only a loss causes one of the protocol's.
    let mut config = Config::default();
    config.repeats_early = false;
    assert_eq!(storm(1, 10_000, &config).retries, 0);
}

#[test]
fn a_thousand_peers_of_ten_connections_all_complete() {
    assert_eq!(storm(1000, 10, &Config::default()).completed, 10_000);
}
