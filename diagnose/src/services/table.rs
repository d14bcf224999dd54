//! Each service's ports, private data and reasons. The offsets of a request to an IP address count
//! from the end of its IP CM header.

use rdma_cep::mad::{Kind, Mad};

use super::description::{Field, Form, Service};

const PLAIN: Service = Service {
    name: "",
    title: "",
    ports: &[],
    is_little_endian: false,
    marks: |_, _| false,
    request: &[],
    reply: &[],
    refusal: &[],
    reasons: &[],
};

/// A message's fields, each as `name offset:size`, and its [`Form`] unless it is a number.
macro_rules! fields {
    ($($name:ident $offset:literal : $size:literal $($form:ident)?),* $(,)?) => {
        &[$(Field { name: stringify!($name), offset: $offset, size: $size, form: [$(Form::$form,)? Form::Number][0] }),*]
    };
}

const RPC: &[Field] =
    fields![magic 0:4 Id, version 4:1, flags 5:1, send_size 6:1 Kib, receive_size 7:1 Kib];
const RDS_IPV4: &[Field] = fields![
    sender 0:4 Address, recipient 4:4 Address, major_version 8:1, minor_version 9:1, minor_mask 10:2, type_of_service 12:1,
    ack_sequence 16:8 Id, credits 24:4,
];
const RDS_IPV6: &[Field] = fields![
    sender 0:16 Address, recipient 16:16 Address, major_version 32:1, minor_version 33:1, minor_mask 34:2, type_of_service 36:1,
    ack_sequence 40:8 Id, credits 48:4,
];
const LUSTRE_OFFER: &[Field] = fields![
    magic 0:4 Id, version 4:2, message_type 6:1, credits 7:1, length 8:4, checksum 12:4, sender_nid 16:8 Nid,
    sender_incarnation 24:8 Id, recipient_nid 32:8 Nid, recipient_incarnation 40:8 Id, queue_depth 48:2,
    max_fragments 50:2, max_message 52:4,
];
const RSOCKETS: &[Field] = fields![
    version 0:1, flags 1:1, credits 2:2, iomap_size 7:1, list_address 8:8 Id, list_rkey 16:4, list_length 20:4,
    buffer_address 24:8 Id, buffer_rkey 32:4, buffer_length 36:4,
];
const IPOIB: &[Field] = fields![ud_qpn 1:3, receive_mtu 4:4];

const RDS: Service = Service {
    name: "rds",
    title: "RDS",
    ports: &[18634],
    request: RDS_IPV4,
    reply: RDS_IPV4,
    refusal: fields![reason 0:4 HostNumber],
    reasons: &[(1, "the version is incompatible", &["major_version", "minor_version"])],
    ..PLAIN
};

const LUSTRE: Service = Service {
    name: "lustre",
    title: "Lustre",
    ports: &[987],
    is_little_endian: true,
    marks: |_, data| data.starts_with(&0x0be9_1b91u32.to_le_bytes()),
    request: LUSTRE_OFFER,
    reply: LUSTRE_OFFER,
    refusal: fields![magic 0:4 Id, version 4:2, reason 6:1, incarnation 8:8 Id, queue_depth 16:2, max_fragments 18:2, max_message 20:4],
    reasons: &[
        (1, "it lost a race to connect", &[]),
        (2, "no resources", &[]),
        (3, "a fatal error", &[]),
        (4, "the version is incompatible", &["version"]),
        (5, "the peer is stale", &["recipient_incarnation"]),
        (6, "the fragment counts differ", &["max_fragments"]),
        (7, "the queue depths differ", &["queue_depth"]),
        (8, "a bad service ID", &[]),
        (9, "it is not ready yet", &[]),
    ],
};

const SRP: Service = Service {
    name: "srp",
    title: "SRP",
    marks: |mad, data| match mad.kind() {
        Kind::Req => {
            mad.ip_pdata().is_ok()
                && is_srp_login(data[11], &data[8..10], &data[12..16], &data[32..48])
        }
        Kind::Rep => {
            data[..4] == [0xc0, 0, 0, 0]
                && is_srp_login(0, &data[24..26], &data[16..20], &data[4..8])
        }
        _ => data[..7] == [0xc2, 0, 0, 0, 0, 1, 0],
    },
    request: fields![
        tag 0:8 Id, buffer_formats 8:2, flags 10:1, max_request 12:4, initiator_port 16:16 Id, target_port 32:16 Id,
        immediate_offset 48:2,
    ],
    reply: fields![request_limit 4:4, tag 8:8 Id, max_request 16:4, max_response 20:4, buffer_formats 24:2, flags 26:1],
    refusal: fields![reason 4:4, tag 8:8 Id, buffer_formats 24:2],
    reasons: &[
        (0x10000, "it cannot make a channel", &[]),
        (0x10001, "no resources", &[]),
        (0x10002, "the largest request is out of range", &["max_request"]),
        (0x10003, "the target port ID is not this target's", &["target_port"]),
        (0x10004, "the descriptor format is unsupported", &["buffer_formats"]),
        (0x10005, "multichannel is unsupported", &["flags"]),
        (0x10006, "the limit of channels is reached", &[]),
    ],
    ..PLAIN
};

/// SRP has neither a port nor a magic number, but a login has a shape.
fn is_srp_login(opcode: u8, formats: &[u8], max_request: &[u8], never_zero: &[u8]) -> bool {
    let is_set = |bytes: &[u8]| bytes.iter().any(|&byte| byte != 0);
    opcode == 0
        && matches!(formats, [0, 2 | 4 | 6])
        && max_request[0] == 0
        && is_set(max_request)
        && is_set(never_zero)
}

fn is_rsocket(mad: &Mad, data: &[u8]) -> bool {
    let has_buffers =
        [2..4, 20..24, 36..40].into_iter().all(|at| data[at].iter().any(|&byte| byte != 0));
    mad.kind() != Kind::Rej && matches!(data, [1, 0..=3, _, _, 0, 0, 0, ..]) && has_buffers
}

pub(super) static SERVICES: &[Service] = &[
    Service {
        name: "nvme",
        title: "NVMe over Fabrics",
        ports: &[4420],
        is_little_endian: true,
        request: fields![recfmt 0:2, qid 2:2, hrqsize 4:2, hsqsize 6:2, cntlid 8:2],
        reply: fields![recfmt 0:2, crqsize 2:2],
        refusal: fields![recfmt 0:2, reason 2:2],
        reasons: &[
            (1, "a bad length of private data", &[]),
            (2, "an unknown record format", &["recfmt"]),
            (3, "a bad queue ID", &["qid"]),
            (4, "a bad send queue size (HSQSIZE)", &["hsqsize", "qid"]),
            (5, "a bad receive queue size (HRQSIZE)", &["hrqsize", "qid"]),
            (6, "no resources", &[]),
            (7, "bad responder resources (IRD)", &[]),
            (8, "a bad initiator depth (ORD)", &[]),
            (9, "a bad controller ID", &["cntlid"]),
        ],
        ..PLAIN
    },
    Service {
        name: "nfs",
        title: "NFS (RPC over RDMA)",
        ports: &[20049],
        marks: |_, data| data.starts_with(&0xf6ab_0e18u32.to_be_bytes()),
        request: RPC,
        reply: RPC,
        ..PLAIN
    },
    Service {
        name: "iser",
        title: "iSER",
        ports: &[3260],
        request: fields![flags 0:1],
        reply: fields![flags 0:1],
        ..PLAIN
    },
    SRP,
    Service {
        marks: |mad, data| {
            mad.kind() == Kind::Req
                && mad.ip_pdata().is_err()
                && is_srp_login(data[0], &data[24..26], &data[16..20], &data[48..64])
        },
        request: fields![
            tag 8:8 Id, max_request 16:4, buffer_formats 24:2, flags 26:1, immediate_offset 28:2, initiator_port 32:16 Id,
            target_port 48:16 Id,
        ],
        ..SRP
    },
    RDS,
    Service { ports: &[16385], request: RDS_IPV6, reply: RDS_IPV6, ..RDS },
    Service { name: "smb", title: "SMB Direct", ports: &[445, 5445], ..PLAIN },
    LUSTRE,
    Service {
        is_little_endian: false,
        marks: |_, data| data.starts_with(&0x0be9_1b91u32.to_be_bytes()),
        ..LUSTRE
    },
    Service {
        name: "rsockets",
        title: "rsockets",
        marks: is_rsocket,
        request: RSOCKETS,
        reply: RSOCKETS,
        ..PLAIN
    },
    Service {
        name: "ipoib",
        title: "IPoIB",
        marks: |mad, _| {
            mad.requested_service().is_some_and(|service| service.get() >> 24 == 1 << 36)
        },
        request: IPOIB,
        reply: IPOIB,
        ..PLAIN
    },
];
