//! What only verbs can tell of an adapter. libibverbs is loaded if the host has it, so that
//! `cepctl` needs nothing to be built or to run without it.
#![allow(unsafe_code, reason = "it calls libibverbs")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{iter, ptr};

use libloading::Library;
use rdma_cep::mad::TimeExponent;
use rdma_cep::transport::Port;

/// Where `local_ca_ack_delay` is in `ibv_device_attr`, and `flags` in `ibv_port_attr`.
const ACK_DELAY_OFFSET: usize = 226;
const PORT_FLAGS_OFFSET: usize = 47;
const GRH_REQUIRED: u8 = 1;

#[derive(Debug, Default)]
pub(super) struct Facts {
    pub(super) device_index: Option<u32>,
    pub(super) ack_delay: Option<TimeExponent>,
    pub(super) requires_grh: bool,
}

type Handle = *mut c_void;

/// Room for either structure.
#[repr(C, align(8))]
struct Attributes([u8; 512]);

pub(super) fn facts_of(port: &Port) -> Facts {
    let mut facts = Facts::default();
    // SAFETY: libibverbs' initialisers ask nothing of the process. It is never unloaded, since its
    // providers stay loaded and point into it.
    if let Ok(library) = unsafe { Library::new("libibverbs.so.1") } {
        ask(&library, port, &mut facts);
        std::mem::forget(library);
    }
    facts
}

fn ask(library: &Library, port: &Port, facts: &mut Facts) -> Option<()> {
    macro_rules! call {
        ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {
            library.get::<unsafe extern "C" fn($($type),*) -> $result>(stringify!($name).as_bytes()).ok()?($($argument),*)
        };
    }
    // SAFETY: each function has the type that `infiniband/verbs.h` gives it, the list ends with a
    // null pointer, and nothing is used after it is freed.
    unsafe {
        let list = call!(ibv_get_device_list(ptr::null_mut() => *mut c_int) -> *mut Handle);
        let entries =
            iter::successors((!list.is_null()).then_some(list), |entry| Some(entry.add(1)));
        for device in entries.map(|entry| *entry).take_while(|device| !device.is_null()) {
            let name =
                CStr::from_ptr(call!(ibv_get_device_name(device => Handle) -> *const c_char));
            if name.to_bytes() != port.device().as_bytes() {
                continue;
            }
            facts.device_index =
                call!(ibv_get_device_index(device => Handle) -> c_int).try_into().ok();
            let (context, mut read) =
                (call!(ibv_open_device(device => Handle) -> Handle), Attributes([0; 512]));
            if context.is_null() {
                break;
            }
            if call!(ibv_query_device(context => Handle, &mut read => &mut Attributes) -> c_int)
                == 0
            {
                facts.ack_delay = TimeExponent::new(read.0[ACK_DELAY_OFFSET]).ok();
            }
            if call!(ibv_query_port(context => Handle, port.number() => u8, &mut read => &mut Attributes) -> c_int)
                == 0
            {
                facts.requires_grh = read.0[PORT_FLAGS_OFFSET] & GRH_REQUIRED != 0;
            }
            call!(ibv_close_device(context => Handle) -> c_int);
        }
        if !list.is_null() {
            call!(ibv_free_device_list(list => *mut Handle) -> ());
        }
        Some(())
    }
}
