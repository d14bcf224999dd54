//! The capture and hex readers of `cepctl` end on any input, with items or an error.
#![no_main]

use rdma_cep_diagnose::{capture, services};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut last, mut service) = (0, None);
    let result = capture::read(bytes, 4791, &mut |item| {
        if let capture::Content::Message(seen) = &item.content {
            service = services::recognise(seen.mad, service);
            let words = service.and_then(|it| it.service.why_refused(Some(seen.mad), seen.mad));
            assert!(words.is_none_or(|words| words.is_ascii()));
        }
        assert!(item.number > std::mem::replace(&mut last, item.number));
        Ok(())
    });
    match result {
        Ok(summary) => assert!(summary.frames >= last.max(summary.messages)),
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
});
