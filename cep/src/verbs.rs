//! Applying [`QpAttrs`] to a real libibverbs QP.
//!
//! The QP may come from any binding of libibverbs, which is loaded at run time.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::{format, io, mem};

use rdma_mad::{Gid, PKey, Path, Qpn};
use rdma_mummy_sys::{
    IBV_GID_TYPE_ROCE_V1, ibv_access_flags as Access, ibv_ah_attr, ibv_context, ibv_gid_entry,
    ibv_mig_state, ibv_modify_qp, ibv_port_attr, ibv_qp, ibv_qp_attr, ibv_qp_attr_mask as Mask,
    ibv_qp_state, ibv_query_gid_ex, ibv_query_pkey, ibv_query_port,
};

use crate::{Connection, Error, QpAttrs, QpStage};

const FULL_MEMBER: u16 = 0x8000;

/// A borrowed `ibv_qp`, and the port that it is to use.
#[derive(Debug, Clone, Copy)]
pub struct QueuePair {
    qp: NonNull<ibv_qp>,
    context: *mut ibv_context,
    qpn: Qpn,
    port: u8,
    roce_v1: bool,
    interface: Option<u32>,
}

// SAFETY: the pointers are only passed to libibverbs, whose calls are thread-safe.
unsafe impl Send for QueuePair {}
// SAFETY: as for `Send`.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    /// Borrows a QP. Ports count from 1.
    ///
    /// # Safety
    ///
    /// `qp` must point to an `ibv_qp` that is not destroyed while this value or a copy is used, or
    /// while a connection that it is [attached](Self::attach) to exists.
    pub unsafe fn from_raw(qp: NonNull<c_void>, port: u8) -> Self {
        let qp = qp.cast::<ibv_qp>();
        // SAFETY: the caller vouches for the pointer, and libibverbs never changes these fields.
        let (context, number) = unsafe { ((*qp.as_ptr()).context, (*qp.as_ptr()).qp_num) };
        Self { qp, context, qpn: Qpn::masked(number), port, roce_v1: false, interface: None }
    }

    /// Whether to use the RoCE v1 entry of our GID, in place of v2's. Both QPs must agree. uDAPL's
    /// socket CM takes the port's first GID, which on most adapters is of v1.
    #[must_use]
    pub fn roce_v1(self, roce_v1: bool) -> Self {
        Self { roce_v1, ..self }
    }

    /// The index of the network interface to use, where our GID is on several VLANs. It is the
    /// `scope_id` of the connection's route, and 0 takes the first.
    #[must_use]
    pub fn interface(self, index: u32) -> Self {
        Self { interface: Some(index).filter(|&index| index != 0), ..self }
    }

    /// The number to offer the peer.
    pub fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// Takes the QP through INIT and RTR to RTS, as in `qp.bring_up(|stage| request.qp_attrs(stage))`.
    pub fn bring_up(
        &self,
        mut attrs: impl FnMut(QpStage) -> Result<QpAttrs, Error>,
    ) -> Result<(), Error> {
        let stages = [QpStage::Init, QpStage::ReadyToReceive, QpStage::ReadyToSend];
        stages.into_iter().try_for_each(|stage| Ok(self.apply(&attrs(stage)?)?))
    }

    /// Moves the QP to the error state when `connection` ends, before the peer is told, which
    /// flushes its work requests. A connection holds one QP. A slow device delays no other connection.
    pub fn attach(self, connection: &Connection) {
        connection.on_end(move || {
            if let Err(error) = self.set_error() {
                tracing::warn!(qpn = %self.qpn, %error, "could not stop the QP");
            }
        });
    }

    /// Moves the QP to the error state.
    pub fn set_error(&self) -> io::Result<()> {
        self.modify(attr_for(ibv_qp_state::IBV_QPS_ERR), Mask::IBV_QP_STATE, "the error state")
    }

    /// Makes one step.
    pub fn apply(&self, attrs: &QpAttrs) -> io::Result<()> {
        let (state, name) = match attrs.stage {
            QpStage::Init => (ibv_qp_state::IBV_QPS_INIT, "INIT"),
            QpStage::ReadyToReceive => (ibv_qp_state::IBV_QPS_RTR, "RTR"),
            QpStage::ReadyToSend | QpStage::Rearm => (ibv_qp_state::IBV_QPS_RTS, "RTS"),
        };
        let (mut attr, mut mask) = (attr_for(state), Mask::IBV_QP_STATE);
        macro_rules! set {
            ($($flag:ident: $field:ident = $value:expr;)*) => {$(
                if let Some(value) = $value {
                    attr.$field = value;
                    mask |= Mask::$flag;
                }
            )*};
        }
        let writes = Access::IBV_ACCESS_REMOTE_WRITE;
        let reads = writes | Access::IBV_ACCESS_REMOTE_READ | Access::IBV_ACCESS_REMOTE_ATOMIC;
        let alternate = attrs.alt_path;
        let other = alternate.map_or(*self, |path| self.on_port_of(&path));
        set! {
            IBV_QP_PORT: port_num = attrs.pkey.map(|_| self.port);
            IBV_QP_PKEY_INDEX: pkey_index = attrs.pkey.map(|pkey| self.pkey_index(pkey)).transpose()?;
            IBV_QP_ACCESS_FLAGS: qp_access_flags = attrs.remote_reads.map(|on| if on { reads.0 } else { writes.0 });
            IBV_QP_AV: ah_attr = attrs.path.map(|path| self.address_vector(&path)).transpose()?;
            IBV_QP_PATH_MTU: path_mtu = attrs.path_mtu.map(|mtu| mtu.get().into());
            IBV_QP_DEST_QPN: dest_qp_num = attrs.dest_qp_num.map(Qpn::get);
            IBV_QP_RQ_PSN: rq_psn = attrs.rq_psn.map(|psn| psn.get());
            IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic = attrs.max_dest_rd_atomic;
            IBV_QP_MIN_RNR_TIMER: min_rnr_timer = attrs.min_rnr_timer.map(|timer| timer.get());
            IBV_QP_ALT_PATH: alt_ah_attr = alternate.map(|path| other.address_vector(&path)).transpose()?;
            IBV_QP_ALT_PATH: alt_timeout = alternate.map(|path| path.ack_timeout().get());
            IBV_QP_ALT_PATH: alt_port_num = alternate.map(|_| other.port);
            IBV_QP_ALT_PATH: alt_pkey_index = attrs.alt_pkey.map(|pkey| other.pkey_index(pkey)).transpose()?;
            IBV_QP_SQ_PSN: sq_psn = attrs.sq_psn.map(|psn| psn.get());
            IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic = attrs.max_rd_atomic;
            IBV_QP_RETRY_CNT: retry_cnt = attrs.retry_cnt.map(|count| count.get());
            IBV_QP_RNR_RETRY: rnr_retry = attrs.rnr_retry.map(|count| count.get());
            IBV_QP_TIMEOUT: timeout = attrs.timeout.map(|timeout| timeout.get());
            IBV_QP_PATH_MIG_STATE: path_mig_state = attrs.rearm.then_some(ibv_mig_state::IBV_MIG_REARM);
        }
        self.modify(attr, mask, name)
    }

    fn modify(&self, mut attr: ibv_qp_attr, mask: Mask, state: &str) -> io::Result<()> {
        // SAFETY: the QP is alive, as `from_raw` requires, and `attr` outlives the call.
        match unsafe { ibv_modify_qp(self.qp.as_ptr(), &mut attr, mask.0 as c_int) } {
            0 => Ok(()),
            errno => {
                let error = io::Error::from_raw_os_error(errno);
                let remedy = "check its present state, the device's limits and that the peer's GID is reachable";
                Err(io::Error::new(
                    error.kind(),
                    format!("cannot move QP {} to {state} ({error}): {remedy}", self.qpn),
                ))
            }
        }
    }

    fn address_vector(&self, path: &Path) -> io::Result<ibv_ah_attr> {
        let mut vector = attr_for(ibv_qp_state::IBV_QPS_RTR).ah_attr;
        vector.port_num = self.port;
        vector.dlid = path.remote_lid().get();
        vector.sl = path.service_level().get();
        vector.static_rate = path.packet_rate().get();
        vector.src_path_bits = path.local_lid().get() as u8 & path_bits_mask(&self.query_port()?);
        if path.hop_limit() > 0 {
            vector.is_global = 1;
            vector.grh.dgid.raw = path.remote_gid().octets();
            vector.grh.sgid_index = self.gid_index(path.local_gid())?;
            vector.grh.flow_label = path.flow_label().get();
            vector.grh.hop_limit = path.hop_limit();
            vector.grh.traffic_class = path.traffic_class();
        }
        Ok(vector)
    }

    /// The same QP on the port at which `path` begins, since an alternate path may use another.
    fn on_port_of(&self, path: &Path) -> Self {
        let ports = (1..=u8::MAX).map(|port| Self { port, ..*self });
        let mut ports = ports.map_while(|qp| Some((qp, qp.query_port().ok()?)));
        let begins_path = |(qp, port): &(Self, ibv_port_attr)| match port.lid {
            0 => qp.gid_index(path.local_gid()).is_ok(),
            lid => path.local_lid().get() & !u16::from(path_bits_mask(port)) == lid,
        };
        ports.find(begins_path).map_or(*self, |(qp, _)| qp)
    }

    fn query_port(&self) -> io::Result<ibv_port_attr> {
        // SAFETY: the attributes are plain integers, and the context lives as long as its QP.
        let (status, port) = unsafe {
            let mut port: ibv_port_attr = mem::zeroed();
            (ibv_query_port(self.context, self.port, &mut port), port)
        };
        if status != 0 {
            let why =
                format!("cannot query port {} of the QP's device: ports count from 1", self.port);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        Ok(port)
    }

    fn gid_index(&self, gid: Gid) -> io::Result<u8> {
        let holds_gid = |&index: &u8| {
            // SAFETY: the entry is plain integers, and the context lives as long as its QP.
            unsafe {
                let mut entry: ibv_gid_entry = mem::zeroed();
                ibv_query_gid_ex(self.context, self.port.into(), index.into(), &mut entry, 0) == 0
                    && entry.gid.raw == gid.octets()
                    && (entry.gid_type == IBV_GID_TYPE_ROCE_V1) == self.roce_v1
                    && self.interface.is_none_or(|index| index == entry.ndev_ifindex)
            }
        };
        (0..=u8::MAX).find(holds_gid).ok_or_else(|| self.lacks(format_args!("the GID {gid}")))
    }

    fn pkey_index(&self, pkey: PKey) -> io::Result<u16> {
        let table = (0..=u16::MAX).map_while(|index| {
            let mut entry = 0;
            // SAFETY: the context lives as long as its QP, and `entry` outlives the call.
            let status =
                unsafe { ibv_query_pkey(self.context, self.port, index.into(), &mut entry) };
            (status == 0).then(|| (index, PKey::new(u16::from_be(entry))))
        });
        // An entry can cost a command to the firmware, so stop at the first full member.
        let mut limited = None;
        for (index, entry) in table.filter(|(_, entry)| entry.same_partition(pkey)) {
            if entry.get() & FULL_MEMBER != 0 {
                return Ok(index);
            }
            limited.get_or_insert(index);
        }
        limited.ok_or_else(|| self.lacks(format_args!("the P_Key {pkey}")))
    }

    fn lacks(&self, what: std::fmt::Arguments<'_>) -> io::Error {
        let why = format!(
            "port {} of the QP's device lacks {what}: create the QP on the device that has it",
            self.port
        );
        io::Error::new(io::ErrorKind::AddrNotAvailable, why)
    }
}

/// The bits of our LID that choose among the port's paths.
fn path_bits_mask(port: &ibv_port_attr) -> u8 {
    (1 << port.lmc.min(7)) - 1
}

fn attr_for(qp_state: ibv_qp_state::Type) -> ibv_qp_attr {
    // SAFETY: this argument of `ibv_modify_qp` is plain integers, for which zero is valid.
    ibv_qp_attr { qp_state, ..unsafe { mem::zeroed() } }
}
