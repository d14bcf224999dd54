//! The capture and hex readers of `cepctl` end on any input, with items or an error.
#![no_main]

#[path = "../../tools/src/capture"]
#[allow(dead_code)]
mod cepctl {
    pub(crate) mod read;
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut last = 0;
    let result = cepctl::read::read(bytes, 4791, &mut |item| {
        assert!(item.number > std::mem::replace(&mut last, item.number));
        Ok(())
    });
    match result {
        Ok(summary) => assert!(summary.frames >= last.max(summary.messages)),
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
});
