//! The address-level API. Each behaviour is tested over UDP and over the socket CM.

mod behaviour;
mod closing;
mod driver;
mod handles;
mod loss;
mod network;
mod scene;
mod socket;
mod stalls;
mod udp;
mod wakeups;

macro_rules! over_both_providers {
    ($($module:ident { $($test:ident)* })*) => {
        mod over_udp {
            $($(#[test] fn $test() { crate::$module::$test(crate::scene::Via::Udp) })*)*
        }
        mod over_sockets {
            $($(#[test] fn $test() { crate::$module::$test(crate::scene::Via::Socket) })*)*
        }
    };
}

over_both_providers! {
    behaviour {
        a_connection_carries_data_addresses_and_matching_qp_attributes
        a_disconnect_that_races_the_peers_ends_each_side_once
        a_disconnect_before_the_accept_is_seen_loses_neither
        disconnecting_twice_sends_one_dreq
        the_races_hold_under_many_threads
        a_reject_brings_its_data_and_no_listener_is_told_apart
        a_rejected_reply_is_not_the_peers_refusal
        a_dropped_request_or_listener_rejects_with_empty_data
        a_dropped_connection_disconnects_and_nobody_has_to_wait
        listening_changes_no_address_and_a_second_listen_harms_nothing
        our_own_deadline_is_told_apart_and_withdraws_the_request
        a_cancelled_or_dropped_wait_leaves_nothing_behind
        an_event_loop_is_woken_through_the_notifier
        shutdown_ends_everything_in_order
        a_look_up_is_answered_or_refused
        data_that_is_too_long_is_refused_with_the_limit
        tokio_tasks_connect_and_their_futures_can_be_dropped
        a_runtime_that_stops_tells_its_waiters
    }
    wakeups {
        a_request_wakes_one_of_many_waiters
        a_request_reaches_a_live_waiter_though_others_are_never_polled_again
        each_step_of_a_connection_wakes_the_wait_for_it
        a_drop_a_cancel_or_a_shutdown_wakes_the_waits_that_it_ends
        a_cancel_withdraws_at_once_though_nobody_waits
        a_cancel_that_comes_too_late_does_nothing
    }
    handles {
        a_reply_is_rejected_with_the_data_given
        received_gives_the_mad_where_there_is_one
        the_first_data_packet_establishes_without_an_rtu
        a_look_up_ends_at_our_own_deadline
        a_dropped_wait_leaves_no_waker_behind
        a_shutdown_cancels_the_requests_that_it_finds
        a_refused_look_up_says_who_refused
        a_panic_that_takes_the_runtime_with_it_still_tells_the_peers
    }
    network {
        each_side_knows_who_disconnected
    }
    closing {
        after_shutdown_the_port_is_free_though_the_handles_live
        shutdown_tells_the_peers_of_every_connection_request_and_look_up
    }
}

#[test]
fn handles_are_send_and_sync() {
    use rdma_cep::*;
    fn shareable<T: Send + Sync + 'static>() {}
    shareable::<(Endpoint, Listener, LookupListener, Request, Reply, Connection, Lookup)>();
    shareable::<(Wait<Connection>, Canceller, Notifier, Error, SharedManager)>();
}
