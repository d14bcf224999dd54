//! What one side's data shows, in words.

use rdma_cep::mad::roce::Aeth;
use rdma_cep::mad::{Psn, RetryCount};

use super::progress::{Progress, Stall};
use super::requests::{Agreed, Requests};
use super::reuse::Reuse;
use crate::explain::finding::{Fault, Finding};
use crate::explain::side::Side;
use crate::output::text;

const HALF_OF_PSNS: u32 = 1 << 23;

/// How far `psn` is ahead of `from`. Over half means behind.
fn ahead(psn: Psn, from: Psn) -> u32 {
    Psn::masked(psn.get().wrapping_sub(from.get())).get()
}

/// A finding's kind, and what follows the words "The active side".
type Fact = Option<(Fault, String)>;

impl Requests {
    pub(super) fn findings(
        &self,
        side: Side,
        agreed: Option<&Agreed>,
        sees_answers: bool,
    ) -> Vec<Finding> {
        let bad_icrc = self.bad_icrc.filter(|_| !self.is_answered).map(|frame| {
            (Fault::DataBadIcrc, format!("'s data has a wrong ICRC, from frame {frame} on, so its peer drops it in silence."))
        });
        let flaw = self.flaw.as_deref().filter(|_| !self.is_answered).map(|(frame, objection)| {
            (
                Fault::LinuxWouldDrop,
                format!("'s data in frame {frame} would be dropped by Linux: {objection}."),
            )
        });
        let first_psn = agreed.and_then(|agreed| self.first_psn(agreed));
        let breaches = agreed.into_iter().flat_map(|agreed| self.breaches(agreed));
        let effects = [
            self.refusal(agreed),
            self.progress
                .stall
                .filter(|_| self.fatal_nak.is_none())
                .and_then(|it| self.stuck(it, agreed, sees_answers)),
            self.rnr_stalls(),
            self.repeats(sees_answers),
        ];
        let causes = [first_psn, flaw, bad_icrc, self.reused_psn()].into_iter().chain(breaches);
        causes
            .chain(effects)
            .flatten()
            .map(|(fault, words)| Finding { fault, words: format!("The {side} side{words}") })
            .collect()
    }

    fn first_psn(&self, agreed: &Agreed) -> Fact {
        let ((frame, psn), wanted) = (self.first?, agreed.psn);
        let is_stuck = !self.progress.has_passed(psn) && self.progress.stall.is_some();
        let how = match ahead(psn, wanted) {
            0 => return None,
            _ if psn == agreed.own_psn => {
                "its own starting PSN, which is the one that it should expect to receive".into()
            }
            HALF_OF_PSNS.. => {
                format!(
                    "{} behind, so its packets are taken for duplicates and never delivered",
                    ahead(wanted, psn)
                )
            }
            // A first packet that is ahead, and gets through, only follows some that the capture missed.
            lead if is_stuck => format!("{lead} ahead"),
            _ => return None,
        };
        let words = format!(
            "'s first packet, in frame {frame}, has PSN {psn}, and its peer expects {wanted}: that is {how}."
        );
        Some((Fault::PsnMismatch, words))
    }

    fn reused_psn(&self) -> Fact {
        let Reuse { frame, psn, earlier_frame, earlier_span } = self.reuse?;
        let rule = match earlier_span {
            1 => "Each packet takes the next PSN.".into(),
            span => format!("That READ takes {span} PSNs, one for each packet of its response."),
        };
        let words = format!(
            "'s new request in frame {frame} has the PSN {psn}, which the request in frame {earlier_frame} has used, so its peer takes it for a duplicate and never carries it out. {rule}"
        );
        Some((Fault::PsnReused, words))
    }

    fn refusal(&self, agreed: Option<&Agreed>) -> Fact {
        let (frame, syndrome) = self.fatal_nak?;
        let why = match syndrome {
            Aeth::NAK_INVALID if self.excess_read.is_some() => {
                format!(
                    "an invalid request, since its peer has {} responder resources",
                    agreed?.reads
                )
            }
            Aeth::NAK_INVALID => {
                "an invalid request, as of a wrong length or a receive buffer that is too small"
                    .into()
            }
            Aeth::NAK_ACCESS => {
                "a remote access error: check the R_Key, the address and the access flags".into()
            }
            0x63 => "a remote operational error".into(),
            _ => format!("syndrome {syndrome:#x}"),
        };
        Some((Fault::Nak, format!("'s data drew a NAK in frame {frame}: {why}.")))
    }

    /// A packet that has not got through by the end of the capture.
    fn stuck(&self, stall: Stall, agreed: Option<&Agreed>, sees_answers: bool) -> Fact {
        let (frame, psn, time) = (stall.frame, stall.psn(), text::time(stall.time));
        let gives_up = |count: Option<RetryCount>, name| {
            let count = count.filter(|count| {
                stall.tries > count.get().into() && !(stall.is_rnr() && *count == RetryCount::MAX)
            });
            count.map_or(String::new(), |count| {
                format!(" That uses up its {name} of {count}, so its QP fails.")
            })
        };
        if stall.is_rnr() {
            let end = gives_up(agreed.map(|it| it.rnr_retry_count), "RNR retry count");
            let tries = text::count(stall.tries, "time");
            return Some((
                Fault::Nak,
                format!(
                    "'s data drew a NAK in frame {frame}: no receive was posted (RNR). It was sent {tries} in {time}.{end}"
                ),
            ));
        }
        if stall.syndrome.is_some()
            && (stall.request.is_none() || self.progress.largest_acknowledged.is_none())
        {
            return Some((
                Fault::Nak,
                format!(
                    "'s data drew a NAK in frame {frame}: a sequence error, where PSN {psn} was expected."
                ),
            ));
        }
        let request = stall.request.filter(|_| sees_answers && stall.tries > 1)?;
        let fate = if request.has_response { "answered" } else { "acknowledged" };
        let which = if self.first?.1 == psn {
            "first packet".into()
        } else {
            format!("packet with PSN {psn}")
        };
        let size = match self.progress.largest_acknowledged {
            Some(largest) if request.size > largest.max(256) => format!(
                " It takes a packet of {} bytes of data, and only those of up to {largest} got through: some link's MTU may be too small for the path MTU.",
                request.size
            ),
            _ => String::new(),
        };
        let end = gives_up(agreed.map(|it| it.retry_count), "retry count");
        let words = format!(
            "'s {which} was sent {} times in {time}, and never {fate}. See frame {frame}.{size}{end}",
            stall.tries
        );
        Some((Fault::NeverAcknowledged, words))
    }

    fn rnr_stalls(&self) -> Fact {
        let rnr = Some(self.progress.rnr).filter(|rnr| rnr.count > 0)?;
        // One that lasts is told of as a NAK.
        if rnr.cost.is_zero() && self.progress.stall.is_some_and(|stall| stall.is_rnr()) {
            return None;
        }
        let words = format!(
            "'s data drew {} from frame {} on, since its peer had no receive posted. It recovered, after {} of waiting in all: post receives sooner, or lower min_rnr_timer.",
            text::count(rnr.count, "RNR NAK"),
            rnr.frame,
            text::time(rnr.cost)
        );
        Some((Fault::RnrStall, words))
    }

    fn repeats(&self, sees_answers: bool) -> Fact {
        let Progress { resent, gaps, needless, stall, .. } = self.progress;
        // Those of a packet that never got through are told of with it.
        let is_told = stall.is_some() && resent.cost.is_zero() && needless == 0 && sees_answers;
        if resent.count + gaps.count == 0 || is_told {
            return None;
        }
        let frame =
            [resent, gaps].into_iter().filter(|it| it.count > 0).map(|it| it.frame).min()?;
        let mut words = format!(
            " sent {} again, from frame {frame} on",
            text::count(resent.count.max(gaps.count), "packet")
        );
        if !resent.cost.is_zero() {
            words += &format!(", which cost {}", text::time(resent.cost));
        }
        words += &match (gaps.count, needless) {
            (0, 0) => ": packets or their answers were lost or late.".into(),
            (0, _) => format!(
                ". The capture has earlier answers for {needless} of them, which were lost or late beyond it."
            ),
            _ => format!(
                ": its peer reported {} with a NAK, so packets were lost or out of order.",
                text::count(gaps.count, "gap")
            ),
        };
        Some((Fault::Retransmitted, words))
    }

    /// Where the data does not keep to the handshake.
    fn breaches(&self, agreed: &Agreed) -> [Fact; 6] {
        // The capture may have missed a response, so only a NAK proves that there were too many.
        let is_refused =
            agreed.reads == 0 || self.fatal_nak.is_some_and(|(_, it)| it == Aeth::NAK_INVALID);
        [
            self.wrong_qpn.filter(|_| !self.has_right_qpn).map(|(frame, qpn)| {
                let words = format!("'s data, from frame {frame} on, has this connection's PSN but goes to QPN {qpn}, not to {}.", agreed.qpn);
                (Fault::DataToWrongQpn, words)
            }),
            self.excess_read.filter(|_| is_refused).map(|(frame, count)| {
                let words = format!(
                    "'s READs and atomics have a depth of {count} in frame {frame}, and its peer offered {} responder resources: raise those, or keep the initiator depth within them.",
                    agreed.reads
                );
                (Fault::ReadsNotOffered, words)
            }),
            self.wrong_type.zip(agreed.qp_type).map(|((frame, own), wanted)| {
                (Fault::DataType, format!(" sends a packet of {} in frame {frame}, and the REQ is for {}.", own.name(), wanted.name()))
            }),
            self.wrong_pkey.map(|(frame, pkey)| {
                (Fault::DataPkey, format!("'s data has the P_Key {pkey} in frame {frame}, and the REQ has {}.", agreed.pkey))
            }),
            self.wrong_size.zip(agreed.mtu).map(|((frame, len), mtu)| {
                (Fault::DataMtu, format!(" does not keep to the path MTU of {mtu} bytes: frame {frame} carries {len}."))
            }),
            self.wrong_class.map(|(frame, class)| {
                let words = format!(
                    "'s data has traffic class {class} in frame {frame}, and the REQ has {}: on a lossless fabric it takes another queue.",
                    agreed.traffic_class
                );
                (Fault::DataTrafficClass, words)
            }),
        ]
    }
}
