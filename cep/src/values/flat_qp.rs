//! A QP's attributes as plain numbers, for a register file or another language.

use rdma_mad::{Gid, Mtu, QpType};

use super::qp::{QpAttrs, QpStage};

macro_rules! flat_attrs {
    (|$init:ident, $rtr:ident, $rts:ident, $path:ident| $($(#[$doc:meta])* $name:ident: $type:ty = $value:expr,)*) => {
        /// All that a handshake settles about our QP, named as in `ibv_qp_attr`. What does not apply
        /// to the QP's type is 0.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct FlatQpAttrs {
            /// The transport service.
            pub qp_type: QpType,
            /// Where the data goes. On RoCEv2 this is the peer's IP address.
            pub dgid: Gid,
            $($(#[$doc])* pub $name: $type,)*
        }

        impl FlatQpAttrs {
            /// Joins the attributes that `of` gives for INIT, RTR and RTS.
            pub(crate) fn gather<E>(of: impl Fn(QpStage) -> Result<QpAttrs, E>) -> Result<Self, E> {
                let ($init, $rtr, $rts) = (of(QpStage::Init)?, of(QpStage::ReadyToReceive)?, of(QpStage::ReadyToSend)?);
                let $path = $rtr.path.unwrap_or_default();
                Ok(Self { qp_type: $init.qp_type, dgid: $path.remote_gid(), $($name: $value,)* })
            }

            /// Each attribute that is a number, with its name.
            pub fn numbers(&self) -> impl Iterator<Item = (&'static str, u32)> + use<> {
                [$((stringify!($name), self.$name.into()),)*].into_iter()
            }
        }
    };
}

flat_attrs! { |init, rtr, rts, path|
    /// The peer's QP.
    dest_qp_num: u32 = rtr.dest_qp_num.unwrap_or_default().get(),
    /// The first PSN to expect.
    rq_psn: u32 = rtr.rq_psn.unwrap_or_default().get(),
    /// The first PSN to send.
    sq_psn: u32 = rts.sq_psn.unwrap_or_default().get(),
    /// The data's flow label.
    flow_label: u32 = path.flow_label().get(),
    /// The peer's LID, or 0 on RoCE.
    dlid: u16 = path.remote_lid().get(),
    /// The partition.
    pkey: u16 = init.pkey.unwrap_or_default().get(),
    /// The path MTU, in bytes.
    path_mtu: u16 = rtr.path_mtu.and_then(Mtu::bytes).unwrap_or(0) as u16,
    /// The data's traffic class.
    traffic_class: u8 = path.traffic_class(),
    /// The data's service level.
    sl: u8 = path.service_level().get(),
    /// The hop limit. On InfiniBand, 0 means no global route header.
    hop_limit: u8 = path.hop_limit(),
    /// The code of the static rate.
    static_rate: u8 = path.packet_rate().get(),
    /// The reads and atomics to serve at once.
    max_dest_rd_atomic: u8 = rtr.max_dest_rd_atomic.unwrap_or(0),
    /// The reads and atomics to have outstanding.
    max_rd_atomic: u8 = rts.max_rd_atomic.unwrap_or(0),
    /// The code of the wait that our RNR NAKs ask for.
    min_rnr_timer: u8 = rtr.min_rnr_timer.unwrap_or_default().get(),
    /// The ACK timeout: 4.096 µs times two to this power.
    timeout: u8 = rts.timeout.unwrap_or_default().get(),
    /// How often to repeat a packet.
    retry_cnt: u8 = rts.retry_cnt.unwrap_or_default().get(),
    /// How often to repeat after an RNR NAK. 7 is for ever.
    rnr_retry: u8 = rts.rnr_retry.unwrap_or_default().get(),
}
