//! A field that is copied from one message to another reads back the same, and writing it back
//! restores every bit: no setter touches a neighbour or a reserved bit.
#![no_main]

use rdma_mad::*;

fn parse(kind: Kind, payload: &[u8; 232]) -> Mad {
    let mut bytes = *Mad::new(0, &Rtu::default()).as_bytes();
    bytes[17] = kind as u8;
    bytes[24..].copy_from_slice(payload);
    *Mad::parse(&bytes).unwrap()
}

macro_rules! check {
    ($ours:ident, $theirs:ident, $($type:ident { $($get:ident $set:ident)* })*) => {$(
        let [original, other] = [&$ours, &$theirs].map(|payload| *parse($type::KIND, payload).get::<$type>().unwrap());
        $(
            let mut changed = original;
            assert_eq!(changed.$set(other.$get()).$get(), other.$get());
            assert_eq!(*changed.$set(original.$get()), original);
        )*
        assert_eq!(Mad::new(0, &original), parse($type::KIND, &$ours));
    )*};
}

libfuzzer_sys::fuzz_target!(|payloads: [[u8; 232]; 2]| {
    let [ours, theirs] = payloads;
    check! { ours, theirs,
        Req {
            local_qpn set_local_qpn starting_psn set_starting_psn pkey set_pkey mtu set_mtu srq set_srq
            retry_count set_retry_count max_cm_retries set_max_cm_retries ece_vendor set_ece_vendor
            remote_response_timeout set_remote_response_timeout primary_path set_primary_path
        }
        Rep {
            local_qpn set_local_qpn xrc_qpn set_xrc_qpn ece_vendor set_ece_vendor failover set_failover
            target_ack_delay set_target_ack_delay rnr_retry_count set_rnr_retry_count
        }
        Mra { subject set_subject service_timeout set_service_timeout }
        Rej { subject set_subject reason set_reason }
        Rtu { remote_comm_id set_remote_comm_id }
        Dreq { remote_qpn set_remote_qpn }
        Drep { local_comm_id set_local_comm_id }
        SidrReq { pkey set_pkey service_id set_service_id }
        SidrRep { status set_status qpn set_qpn ece_vendor set_ece_vendor }
        Lap { remote_qpn set_remote_qpn alternate_path set_alternate_path }
        Apr { status set_status }
    }
});
