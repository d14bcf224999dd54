//! The socket CM's codec: a message parses only once all of it is there, and to its own bytes.
#![no_main]

#[path = "../../cep/src/endpoint/backend/socket/codec.rs"]
#[allow(dead_code)]
mod codec;

use codec::{Message, Op};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = codec::parse_rtu(bytes);
    let Ok(Some(message)) = Message::parse(bytes) else { return };
    let wire = message.wire();
    assert!(bytes.starts_with(wire) && wire.ends_with(message.pdata()));
    assert!((0..wire.len()).all(|len| Message::parse(&wire[..len]) == Ok(None)));

    let rejection = message.rejection(Op::UserReject).with_pdata(bytes);
    assert_eq!(Message::parse(rejection.wire()), Ok(Some(rejection)));
    if let Ok(offer) = message.offer() {
        assert_eq!(
            Message::new(message.op(), &offer, ([127, 0, 0, 1], 1).into()).offer(),
            Ok(offer)
        );
    }
});
