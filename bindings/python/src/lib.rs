//! The native half of the Python package. It turns values, and `rdma_cep/*.py` makes them pleasant.

mod check;
mod device;
mod endpoint;
mod ethernet;
mod held;
mod manager;
mod messages;
mod stack;
mod values;
mod wait;
mod work;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::check::{Check, cases};
    #[pymodule_export]
    use crate::device::{Device, DeviceLink, DeviceListener, DeviceRequest, Region};
    #[pymodule_export]
    use crate::endpoint::{Connection, Endpoint, Listener, Lookup, LookupListener, Reply, Request};
    #[pymodule_export]
    use crate::ethernet::{Recorder, Station};
    #[pymodule_export]
    use crate::manager::Manager;
    #[pymodule_export]
    use crate::messages::{
        blank, explain, fields, frame, ip_cm_header, kind_of, reject_reason, unframe, with_field,
    };
    #[pymodule_export]
    use crate::stack::Stack;
    #[pymodule_export]
    use crate::wait::{Notifier, Wait};
    #[pymodule_export]
    use crate::work::Work;
}
