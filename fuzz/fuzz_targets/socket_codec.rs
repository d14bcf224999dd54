//! The socket CM's codec. It is private, so its checks are beside it.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rdma_cep::fuzz_socket_codec(bytes));
