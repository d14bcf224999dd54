//! How a port stands in its subnet.

use crate::{Gid, Lid, PKey, Path, Route, ServiceLevel};

/// What the subnet manager (SM) has told a port. The default is a port that is down.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Subnet {
    /// Whether the port can send.
    pub is_active: bool,
    /// The port's base LID.
    pub lid: Lid,
    /// The LID of the SM, which is where the subnet administrator is.
    pub sm_lid: Lid,
    /// The service level that reaches it.
    pub sm_service_level: ServiceLevel,
}

impl Subnet {
    /// A port that is up.
    pub fn active(lid: Lid, sm_lid: Lid, sm_service_level: ServiceLevel) -> Self {
        Self { is_active: true, lid, sm_lid, sm_service_level }
    }

    /// The route from the port, which has `local_gid`, to the subnet administrator.
    pub fn route_to_sa(&self, local_gid: Gid) -> Route {
        let mut path = Path::default();
        path.set_local_gid(local_gid).set_local_lid(self.lid).set_remote_lid(self.sm_lid);
        Route::infiniband(path.set_service_level(self.sm_service_level), PKey::DEFAULT)
    }
}
