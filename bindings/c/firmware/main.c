// Connects to the peer's port 7471 and disconnects. Then it accepts one connection on its own.
#include <rdma_cep.h>

#include "board.h"

enum { CONNECTIONS = 8, PORT = 7471 };
static uint8_t memory[RCEP_MEMORY(CONNECTIONS, 1)], received[RCEP_MAX_PACKET];
static rcep_manager *cm;
static uint64_t now;

static rcep_address address(const uint8_t *ip) { return rcep_ipv4(ip[0], ip[1], ip[2], ip[3], PORT); }

static void send_packets(void) {
    uint8_t packet[RCEP_MAX_PACKET];
    for (int len; (len = rcep_poll_packet(cm, packet, sizeof packet)) > 0;) board_send(packet, len);
}

static rcep_event next_event(void) {
    rcep_event event;
    for (send_packets(); rcep_poll_event(cm, &event, sizeof event) == 0; send_packets()) {
        size_t len = board_receive(received, sizeof received);
        now = board_nanoseconds();
        // A packet that gives RCEP_ERR_NOT_CM would go to the data path.
        if (len) rcep_handle_packet(cm, now, received, len);
        else if (now >= rcep_next_deadline(cm)) rcep_handle_timeout(cm, now);
        else board_wait();
    }
    return event;
}

// Real firmware would program its QP here. Its buffer is on the stack only while it runs.
__attribute__((noinline)) static void show_peer(const char *what, rcep_cid cid) {
    char pdata[RCEP_MAX_PDATA + 1] = "";
    rcep_qp_attrs attrs;
    rcep_get_pdata(cm, cid, pdata, RCEP_MAX_PDATA);
    rcep_get_qp_attrs(cm, cid, &attrs, sizeof attrs);
    for (char *at = pdata; *at; at++)
        if (*at < ' ' || *at > '~') *at = '?';
    board_print(what), board_print(" from QP "), board_print_number(attrs.dest_qp_num);
    board_print(": "), board_print(pdata), board_print("\n");
}

static rcep_params offer(uint32_t qpn) {
    rcep_params params;
    rcep_params_init(&params, sizeof params, qpn);
    params.pdata = "from firmware";
    params.pdata_len = 13;
    return params;
}

// Follows one connection to its end, and says whether that was a disconnect.
static int converse(void) {
    for (;;) {
        rcep_event event = next_event();
        rcep_params params = offer(0x12);
        switch (event.kind) {
        case RCEP_EVENT_REQUEST: show_peer("request", event.cid), rcep_accept(cm, now, event.cid, &params); break;
        case RCEP_EVENT_REPLY: show_peer("reply", event.cid), rcep_confirm(cm, now, event.cid); break;
        case RCEP_EVENT_ESTABLISHED: if (!event.listener) rcep_disconnect(cm, now, event.cid); break;
        case RCEP_EVENT_ENDED:
            rcep_destroy(cm, now, event.cid), send_packets();
            return event.outcome == RCEP_OUTCOME_DISCONNECTED;
        }
    }
}

int main(void) {
    rcep_address own = address(board_settings.own_ip), peer = address(board_settings.peer_ip);
    rcep_params params = offer(0x11);
    rcep_config config;
    rcep_cid cid;
    rcep_config_init(&config, sizeof config);
    config.max_connections = CONNECTIONS;
    int error = rcep_manager_init(&cm, &config, board_settings.seed, memory, sizeof memory);
    if (error || (error = rcep_connect(cm, now, own, peer, &params, &cid))) return board_print(rcep_strerror(error)), 1;
    if (!converse() || rcep_listen(cm, own, &cid) < 0) return 1;
    board_print("listening\n");
    return !converse();
}
