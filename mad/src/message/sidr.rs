//! Service ID resolution: finding the QP behind a datagram service.

use super::{INFO_LEN, TooLong, fill_info, stated_info};
use crate::{CommId, Kind, PKey, QKey, Qpn, ServiceId, SidrStatus, VendorId};

words! {
    StatusWord {
        #[bits(8)] status: SidrStatus,
        info_len: u8,
        vendor_high: u16,
    }
    QpWord {
        #[bits(24)] qpn: Qpn,
        vendor_low: u8,
    }
}

layout! {
    /// SIDR_REQ: which QP serves this service?
    pub struct SidrReq {
        request_id: CommId,
        pkey: PKey,
        reserved: [u8; 2],
        service_id: ServiceId,
        pdata: [u8; 216],
    }
}

accessors! {
    SidrReq {
        /// The sender's name for the look-up.
        request_id, set_request_id: CommId;
        /// The partition.
        pkey, set_pkey: PKey;
        /// The service asked for.
        service_id, set_service_id: ServiceId;
    }
    shown pdata
}

layout! {
    /// SIDR_REP: the answer to a SIDR_REQ.
    pub struct SidrRep {
        request_id: CommId,
        word: StatusWord,
        qp: QpWord,
        service_id: ServiceId,
        qkey: QKey,
        info: [u8; INFO_LEN],
        pdata: [u8; 136],
    }
}

accessors! {
    SidrRep {
        /// The recipient's name for the look-up.
        request_id, set_request_id: CommId;
        /// Whether the service was found.
        status, set_status: SidrStatus => word;
        /// The QP that serves it.
        qpn, set_qpn: Qpn => qp;
        /// The service asked for.
        service_id, set_service_id: ServiceId;
        /// That QP's key.
        qkey, set_qkey: QKey;
    }
    shown ece_vendor, info, pdata
}

impl SidrRep {
    /// The vendor of the ECE options.
    pub fn ece_vendor(&self) -> VendorId {
        VendorId::masked(u32::from(self.word.vendor_high()) << 8 | u32::from(self.qp.vendor_low()))
    }

    /// Sets [`ece_vendor`](Self::ece_vendor).
    pub fn set_ece_vendor(&mut self, vendor: VendorId) -> &mut Self {
        self.word.set_vendor_high((vendor.get() >> 8) as u16);
        self.qp.set_vendor_low(vendor.get() as u8);
        self
    }

    /// The additional information, as long as the sender says it is.
    pub fn info(&self) -> &[u8] {
        stated_info(&self.info, self.word.info_len())
    }

    /// Sets [`info`](Self::info), up to 72 bytes.
    pub fn set_info(&mut self, info: &[u8]) -> Result<&mut Self, TooLong> {
        self.word.set_info_len(fill_info(&mut self.info, info, Kind::SidrRep)?);
        Ok(self)
    }
}
