//! Which faults a sweep tries, and which of them the transport hides.

use std::collections::BTreeMap;
use std::time::Duration;

use rdma_cep::mad::{Kind, RejectReason};

use crate::faults::{Action, Rule, Subject, When};

const ACTIONS: [Action; 11] = [
    Action::Fail,
    Action::Reject(RejectReason::CONSUMER),
    Action::Reject(RejectReason::INVALID_SERVICE_ID),
    Action::Disconnect,
    Action::RemoveDevice,
    Action::ChangeAddress,
    Action::PortDown(None),
    // At the usual scale, the CM outlasts this, and a QP with the usual retries does not.
    Action::PortDown(Some(Duration::from_millis(100))),
    Action::Drop,
    Action::Duplicate,
    // At the usual scale, this is longer than a CM's first timeout.
    Action::Delay(Duration::from_millis(100)),
];

/// How often a run has reached each step that a fault could act on.
#[derive(Debug, Clone)]
pub struct Steps(pub(super) BTreeMap<Subject, u64>);

impl Steps {
    /// Whether the run has made a call that an adapter can refuse.
    pub fn has_calls(&self) -> bool {
        self.0.keys().any(|subject| matches!(subject, Subject::Call(_)))
    }

    /// Whether the run has sent anything, or has looked for a peer.
    pub fn has_packets(&self) -> bool {
        self.0.keys().any(|subject| !matches!(subject, Subject::Listening | Subject::Call(_)))
    }

    /// At most `budget` faults to try, and how many there could be.
    pub fn plan(&self, budget: usize) -> (Vec<Rule>, u64) {
        plan(&self.0, budget)
    }
}

/// Whether a reliable transport makes up for this fault by itself, if it is allowed to retry.
///
/// A lost REJ is not made up for, and neither is any message of SIDR: the server is asked twice.
pub(super) fn can_be_hidden(rule: Rule) -> bool {
    let is_repeated = match rule.subject {
        Subject::Message(kind) => ![Kind::Rej, Kind::SidrReq, Kind::SidrRep].contains(&kind),
        subject => matches!(subject, Subject::Data | Subject::Rnr),
    };
    let is_passing =
        matches!(rule.action, Action::Drop | Action::Duplicate | Action::Delay(_) | Action::Fail);
    is_repeated && is_passing && rule.when != When::Always
}

/// Each fault at each step that a clean run has reached, by its `counts`, and how many those are.
/// Where that is more than `budget`, every fault keeps as many steps as any other, spread over the run.
/// If even one step of each is too much, the faults are thinned out evenly.
fn plan(counts: &BTreeMap<Subject, u64>, budget: usize) -> (Vec<Rule>, u64) {
    let mut faults = Vec::new();
    // QPs that were connected by other means have no ID to disconnect, or to tell of an address.
    let has_ids =
        [Kind::Req, Kind::SidrReq].iter().any(|&kind| counts.contains_key(&Subject::Message(kind)));
    for (&subject, &count) in counts.iter().filter(|(subject, _)| **subject != Subject::AnyMessage)
    {
        let can_happen = |action: &Action| match action {
            Action::Reject(RejectReason::INVALID_SERVICE_ID) => {
                subject == Subject::Message(Kind::Req)
            }
            Action::Disconnect | Action::ChangeAddress => has_ids || subject != Subject::Data,
            _ => true,
        };
        for action in
            ACTIONS.into_iter().filter(|action| action.suits(subject) && can_happen(action))
        {
            faults.push((Rule::anywhere(action, subject, When::Nth(1)), count));
            // One lost packet is only repeated. It takes the loss of all to cause a timeout.
            faults.extend(
                (action == Action::Drop)
                    .then_some((Rule::anywhere(action, subject, When::Always), 1)),
            );
        }
    }
    let runs = |most: u64| faults.iter().map(|(_, count)| most.min(*count)).sum::<u64>();
    let most =
        (1..=budget as u64).take_while(|&most| runs(most) <= budget as u64).last().unwrap_or(1);
    let steps = |&(rule, count): &(Rule, u64)| {
        let taken = count.min(most);
        (0..taken).map(move |index| match rule.when {
            When::Always => rule,
            _ => Rule { when: When::Nth(1 + index * (count - 1) / (taken - 1).max(1)), ..rule },
        })
    };
    let rules: Vec<_> = faults.iter().flat_map(steps).collect();
    let kept = rules.len().min(budget);
    ((0..kept).map(|index| rules[index * rules.len() / kept]).collect(), runs(u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_its_first_and_last_steps_and_a_short_one_keeps_all() {
        let (rules, all) = plan(&[(Subject::Address, 2), (Subject::Access, 1001)].into(), 5);
        let rules: Vec<_> = rules.iter().map(Rule::to_string).collect();
        assert_eq!(
            rules,
            ["fail:addr@1", "fail:addr@2", "fail:access@1", "fail:access@501", "fail:access@1001"]
        );
        assert_eq!(all, 1003);
    }

    #[test]
    fn only_data_on_a_connection_is_disconnected() {
        let disconnects = |subjects: &[Subject]| {
            let (rules, _) = plan(&subjects.iter().map(|subject| (*subject, 1)).collect(), 99);
            rules.iter().any(|rule| rule.action == Action::Disconnect)
        };
        assert!(disconnects(&[Subject::Data, Subject::Message(Kind::Req)]));
        assert!(!disconnects(&[Subject::Data]));
    }

    #[test]
    fn the_address_changes_under_the_datagrams_that_follow_a_look_up() {
        let (rules, _) =
            plan(&[(Subject::Data, 1), (Subject::Message(Kind::SidrReq), 1)].into(), 99);
        assert!(rules.iter().any(|rule| rule.to_string() == "change-address:data@1"));
    }

    #[test]
    fn the_transport_hides_one_loss_but_not_the_loss_of_all() {
        let is_hidden = |rule: &str| can_be_hidden(rule.parse().unwrap());
        for rule in ["drop:data@3", "duplicate:rep@1", "delay=1ms:rtu@1", "fail:rnr@2"] {
            assert!(is_hidden(rule), "{rule}");
        }
        for rule in ["drop:data", "drop:rej@1", "fail:access@1", "port-down=1ms:data@1"] {
            assert!(!is_hidden(rule), "{rule}");
        }
    }

    #[test]
    fn a_small_budget_is_not_spent_on_the_first_subjects_alone() {
        let subjects = [Subject::Address, Subject::Route, Subject::Rnr, Subject::Access];
        let (rules, _) = plan(&subjects.map(|subject| (subject, 1)).into(), 2);
        assert_eq!([rules[0].subject, rules[1].subject], [Subject::Address, Subject::Rnr]);
    }
}
