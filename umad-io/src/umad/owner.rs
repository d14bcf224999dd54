//! How to take a port's CM messages from the kernel.

use std::fs;
use std::path::Path;

/// The command that unloads `ib_cm`, after every module under `modules` that holds it.
pub(super) fn unload_command(modules: &Path) -> String {
    let mut order = Vec::new();
    add_with_holders(modules, "ib_cm".into(), &mut order);
    format!("modprobe -r {}", order.join(" "))
}

fn add_with_holders(modules: &Path, module: String, order: &mut Vec<String>) {
    if order.contains(&module) {
        return;
    }
    let holders =
        fs::read_dir(modules.join(&module).join("holders")).into_iter().flatten().flatten();
    let mut holders: Vec<String> =
        holders.map(|holder| holder.file_name().to_string_lossy().into()).collect();
    holders.sort();
    holders.into_iter().for_each(|holder| add_with_holders(modules, holder, order));
    order.push(module);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_module_comes_once_and_before_those_that_it_holds() {
        let root = tempfile::tempdir().unwrap();
        for path in [
            "ib_cm/holders/ib_ipoib",
            "ib_cm/holders/ib_srpt",
            "ib_cm/holders/rdma_cm",
            "rdma_cm/holders/ib_iser",
            "rdma_cm/holders/ib_srpt",
            "rdma_cm/holders/rpcrdma",
        ] {
            fs::create_dir_all(root.path().join(path)).unwrap();
        }
        assert_eq!(
            unload_command(root.path()),
            "modprobe -r ib_ipoib ib_srpt ib_iser rpcrdma rdma_cm ib_cm"
        );
    }
}
