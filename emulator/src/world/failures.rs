//! Putting rules in force, and carrying out those that act on a connection or on a device.

use super::World;
use crate::faults::{Action, MAX_RULES, Place, Rule, Site, Subject};
use crate::net::{Hop, Triggered};
use crate::ucma::abi::response::EventKind;
use crate::ucma::host::AdapterKey;
use crate::ucma::{Entry, Milestone};

impl World {
    /// Puts rules in force. Those of the moment `now` have acted when this returns.
    pub(crate) fn inject(&mut self, rules: &[Rule]) -> Result<(), String> {
        rules.iter().try_for_each(|rule| self.check(rule))?;
        if self.shared.faults.rules().len() + rules.len() > MAX_RULES {
            return Err(format!(
                "at most {MAX_RULES} rules can be in force: take some away with `cepctl inject --clear`"
            ));
        }
        for rule in rules {
            self.shared.faults.add(*rule);
        }
        self.choose_path();
        for rule in self.shared.faults.fire_now() {
            self.act_everywhere(rule);
        }
        self.settle();
        Ok(())
    }

    /// Takes these rules away, or with none, all. The ports that they hold down come up.
    pub(crate) fn clear(&mut self, rules: &[Rule]) -> Result<(), String> {
        if let Some(rule) =
            rules.iter().find(|rule| self.shared.faults.rules().all(|own| own != *rule))
        {
            return Err(format!(
                "{rule} is not in force: give it as it was injected, or give no rule to clear all"
            ));
        }
        let is_cleared = |rule: &Rule| rules.is_empty() || rules.contains(rule);
        for unfired in self.shared.faults.unfired().iter().filter(|it| is_cleared(&it.rule)) {
            self.warn(unfired.to_string());
        }
        let removed = self.shared.faults.remove(is_cleared);
        for (site, ..) in
            self.outages.extract_if(.., |(_, rule, _)| removed.contains(rule)).collect::<Vec<_>>()
        {
            self.update_device(site);
        }
        self.choose_path();
        self.settle();
        Ok(())
    }

    fn check(&self, rule: &Rule) -> Result<(), String> {
        let (hosts, devices) = (self.nodes.len(), self.nodes[0].machine.devices.len());
        let (last_host, device) = match rule.place {
            Place::Anywhere => (1, None),
            Place::Host(host) => (host, None),
            Place::Device(site) => (site.host, Some(site.device)),
            Place::Between(one, other) => (one.max(other), None),
        };
        if rule.needs_soft_device() && devices == 0 {
            Err(format!(
                "{rule} acts on QPs, which are the adapter's or the program's own here: add --soft"
            ))
        } else if usize::from(last_host) > hosts {
            Err(format!("{rule} names host {last_host}, and the last is {hosts}: raise --hosts"))
        } else if let Some(device) = device.filter(|device| usize::from(*device) >= devices) {
            Err(format!(
                "{rule} names rxe{device}, and each host has {devices} devices: raise --devices"
            ))
        } else {
            Ok(())
        }
    }

    /// The direct path is off wherever packets matter. Its copies need the iovecs of a 64-bit machine.
    fn choose_path(&mut self) {
        let shared = &self.shared;
        let needs_packets =
            shared.faults.are_counted() || shared.net.recording.is_on() || shared.is_strict;
        self.verbs.allow_direct_path(
            self.is_private && !needs_packets && cfg!(target_pointer_width = "64"),
        );
    }

    /// Fires the rules of the moment that an ID has reached.
    pub(super) fn fire_at(&mut self, host: u8, milestone: Milestone, entry: &Entry) {
        let subject = match milestone {
            Milestone::Listening => Subject::Listening,
            Milestone::Taken(EventKind::Request, _) => Subject::Requested,
            Milestone::Event(EventKind::Established, _) => Subject::Established,
            _ => return,
        };
        let sites = self.sites_of(host, entry);
        let rules = match entry.id.place {
            Some(_) => self.shared.faults.fire(subject, sites),
            // A wildcard listener is on every device of its host.
            None => self.shared.faults.fire_on_host(subject, host),
        };
        for rule in rules {
            self.act(rule, sites, Some((host, entry)));
        }
    }

    /// The sites of an ID, and of its peer.
    fn sites_of(&self, host: u8, entry: &Entry) -> [Option<Site>; 2] {
        let own =
            entry.id.place.and_then(|place| self.node(host)?.machine.ports.get(&place.adapter.key));
        let peer =
            entry.id.place.and_then(|place| self.shared.net.stations.get(&place.route.remote_gid));
        [
            Some(own.map_or(Site { host, device: 0 }, |port| port.key.site)),
            peer.map(|station| station.port.site),
        ]
    }

    /// Carries out the faults that the QPs' packets have set off.
    pub(super) fn carry_out_triggered(&mut self) {
        for Triggered { rule, sites: [from, to], qpn } in
            std::mem::take(&mut self.shared.net.triggered)
        {
            let hosts = [to, from].into_iter().flatten().map(|site| site.host);
            let mut entries = hosts
                .filter_map(|host| Some((host, self.with_cm(host, |cm| cm.connection_of(qpn))?)));
            let entry = entries.next();
            if entry.is_none() && matches!(rule.action, Action::Disconnect | Action::ChangeAddress)
            {
                self.warn(format!("the fault did nothing, since the CM did not connect QP {qpn}"));
            }
            self.act(rule, [to, from], entry.as_ref().map(|(host, entry)| (*host, entry)));
        }
    }

    /// Carries out a rule that has fired at `sites`, of which the first is preferred.
    fn act(&mut self, rule: Rule, sites: [Option<Site>; 2], id: Option<(u8, &Entry)>) {
        let place = id.and_then(|(_, entry)| entry.id.place);
        let is_wildcard = id.is_some() && place.is_none();
        let site = sites.into_iter().flatten().find(|site| rule.place.has([Some(*site), None]));
        match (rule.action, id.zip(place)) {
            (Action::Disconnect, Some(((host, entry), _))) => self.disconnect(host, entry),
            (Action::ChangeAddress, Some(((host, _), place)))
                if site.is_none_or(|site| site.host == host) =>
            {
                self.with_cm(host, |cm| cm.note_failover(place.interface, None));
            }
            (Action::ChangeAddress, None) | (Action::Disconnect, _) => {}
            // An RDMA port goes alone, and a software device with all of its addresses.
            (Action::RemoveDevice, Some(((host, _), place))) if !self.has_soft_devices() => {
                self.drop_port(host, place.adapter.key)
            }
            _ if is_wildcard => {
                let place = if rule.place == Place::Anywhere {
                    id.map_or(rule.place, |(host, _)| Place::Host(host))
                } else {
                    rule.place
                };
                self.act_on_devices(rule, place);
            }
            _ => self.act_on_devices(rule, site.map_or(rule.place, Place::Device)),
        }
    }

    /// Carries out a rule of the moment `now`.
    fn act_everywhere(&mut self, rule: Rule) {
        if rule.action != Action::Disconnect {
            return self.act_on_devices(rule, rule.place);
        }
        for host in 1..=self.nodes.len() as u8 {
            for entry in self.nodes[usize::from(host) - 1].cm.entries(0).collect::<Vec<_>>() {
                if rule.place.has(self.sites_of(host, &entry)) {
                    self.disconnect(host, &entry);
                    // Both ends of this connection have ended before the other's turn comes.
                    self.settle();
                }
            }
        }
    }

    fn act_on_devices(&mut self, rule: Rule, place: Place) {
        let ports =
            self.nodes.iter().flat_map(|node| node.machine.ports.values()).map(|port| port.key);
        for port in ports.filter(|port| place.has([Some(port.site), None])).collect::<Vec<_>>() {
            match rule.action {
                Action::RemoveDevice => {
                    if let Some(device) = self.device_at(port.site) {
                        self.verbs.remove_device(device);
                        self.news.changes.push((device, Vec::new()));
                    }
                    self.drop_port(port.site.host, port.adapter);
                }
                Action::PortDown(time) => {
                    self.outages.retain(|(site, own, _)| (*site, *own) != (port.site, rule));
                    self.outages.push((
                        port.site,
                        rule,
                        time.map(|time| self.shared.clock.now() + time),
                    ));
                    self.update_device(port.site);
                }
                _ => self.with_cm(port.site.host, |cm| cm.note_new_address(port.adapter)),
            }
        }
    }

    fn drop_port(&mut self, host: u8, adapter: AdapterKey) {
        self.nodes[usize::from(host) - 1].drop_port(adapter, &mut self.shared);
        self.busy.entry(host).or_default();
    }

    /// Tells each end of an ID's connection that the other has ended it.
    fn disconnect(&mut self, host: u8, entry: &Entry) {
        let endings = self.with_cm(host, |cm| cm.endings(entry.key));
        let port = entry.id.place.and_then(|place| {
            Some((self.node(host)?.machine.ports.get(&place.adapter.key)?.key, place.route))
        });
        if let Some(((to_us, to_peer), (port, route))) = endings.zip(port) {
            self.shared.net.forge(Hop::In(port), route, &to_us);
            if let Some(to_peer) = to_peer {
                self.shared.net.forge(Hop::Out(port), route, &to_peer);
            }
        }
    }

    /// Brings up the ports whose time of being down is over.
    pub(super) fn end_outages(&mut self) {
        let now = self.shared.clock.now();
        let over =
            self.outages.extract_if(.., |(.., until)| until.is_some_and(|until| until <= now));
        for (site, ..) in over.collect::<Vec<_>>() {
            self.update_device(site);
        }
    }

    /// Gives a software device its addresses and the state of its port, as they are now.
    pub(super) fn update_device(&mut self, site: Site) {
        let Some(key) = self.device_at(site) else { return };
        let is_up = self.has_link && self.outages.iter().all(|(own, ..)| *own != site);
        let gids =
            self.nodes[usize::from(site.host) - 1].machine.devices[usize::from(site.device)].gids();
        let events = self
            .verbs
            .change(key, |description| (description.is_up, description.gids) = (is_up, gids));
        if !events.is_empty() {
            self.news.changes.push((key, events));
        }
        if !is_up {
            self.shared.net.down.insert(site);
        } else if self.shared.net.down.remove(&site) {
            for host in 1..=self.nodes.len() as u8 {
                self.with_cm(host, |cm| cm.note_link_up());
            }
        }
    }
}
