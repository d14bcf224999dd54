//! Many connections at once, over real sockets.

use rdma_cep_tests::storm::storm;

#[test]
fn ten_thousand_connects_at_once_need_no_retransmission() {
    assert_eq!(storm(1, 10_000).retries, 0);
}

#[test]
fn a_thousand_peers_of_ten_connections_all_complete() {
    assert_eq!(storm(1000, 10).completed, 10_000);
}
