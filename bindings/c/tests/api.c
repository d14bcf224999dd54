// The C API, as a program uses it and misuses it. It is valid C++ too.
#include <poll.h>
#include <rdma_cep.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)))
#define SECOND 1000000000ull

// Each has exactly the memory that it asks for, at an odd address, so that an overrun is caught.
typedef struct {
    rcep_manager *cm;
    char *memory;
} side;

static side bare_with(uint8_t name, uint32_t connections, uint32_t listeners, uint32_t keepalive_ms, uint32_t max_mtu) {
    uint8_t seed[16] = {name};
    rcep_config config;
    CHECK(rcep_config_init(&config, sizeof config) == 0);
    config.max_connections = connections;
    config.max_listeners = listeners;
    config.keepalive_ms = keepalive_ms, config.max_mtu = max_mtu;
    size_t size = rcep_manager_size(&config);
    CHECK(size == RCEP_MEMORY((size_t)connections, listeners) + (keepalive_ms ? RCEP_KEEPALIVE_MEMORY(connections) : 0));
    side made = {NULL, (char *)malloc(size + 1)};
    CHECK(rcep_manager_init(&made.cm, &config, seed, made.memory + 1, size - 1) == RCEP_ERR_SHORT_BUFFER);
    CHECK(rcep_manager_init(&made.cm, &config, seed, made.memory + 1, size) == 0);
    return made;
}

static side bare(uint8_t name, uint32_t connections, uint32_t listeners) { return bare_with(name, connections, listeners, 0, 0); }

static int carry(side from, side to, uint64_t now) {
    uint8_t packet[RCEP_MAX_PACKET];
    int len, count = 0;
    for (; (len = rcep_poll_packet(from.cm, packet, sizeof packet)) > 0; count++)
        CHECK(rcep_handle_packet(to.cm, now, packet, len) == 0);
    return count;
}

static rcep_event next(rcep_manager *cm, uint32_t kind) {
    rcep_event event;
    CHECK(rcep_poll_event(cm, &event, sizeof event) == 1 && event.kind == kind);
    return event;
}

static rcep_params offer(uint32_t qpn, const char *pdata) {
    rcep_params params;
    CHECK(rcep_params_init(&params, sizeof params, qpn) == 0);
    params.pdata = pdata;
    params.pdata_len = strlen(pdata);
    return params;
}

static int has_pdata(rcep_manager *cm, rcep_cid cid, int len, const char *text) {
    char pdata[RCEP_MAX_PDATA];
    return rcep_get_pdata(cm, cid, pdata, sizeof pdata) == len && strcmp(pdata, text) == 0;
}

#define CLIENT rcep_ipv4(192, 0, 2, 1, 50000)
#define SERVER rcep_ipv4(192, 0, 2, 2, 7471)

static void a_lost_request_is_repeated_and_the_connection_comes_up_and_ends(void) {
    side a = bare(1, 8, 0), p = bare(2, 8, 1);
    rcep_params request = offer(0x11, "hello"), reply = offer(0x22, "welcome");
    rcep_cid listener, active;
    uint8_t packet[RCEP_MAX_PACKET];
    request.psn = 100, request.mtu = 2048, request.traffic_class = 104, reply.psn = 200;
    CHECK(rcep_listen(p.cm, SERVER, &listener) == 0 && rcep_next_deadline(p.cm) == UINT64_MAX);
    CHECK(rcep_connect(a.cm, 0, CLIENT, SERVER, &request, &active) == 0);
    CHECK(rcep_poll_packet(a.cm, packet, sizeof packet) == 308 && packet[1] == 104);
    packet[200] ^= 1;
    CHECK(rcep_handle_packet(p.cm, 0, packet, 308) == RCEP_ERR_BAD_ICRC);
    CHECK(rcep_handle_packet(p.cm, 0, packet, 100) == RCEP_ERR_NOT_CM);

    uint64_t now = rcep_next_deadline(a.cm);
    CHECK(now / SECOND == 4 && rcep_handle_timeout(a.cm, now) == 0 && carry(a, p, now) == 1);
    rcep_event asked = next(p.cm, RCEP_EVENT_REQUEST);
    CHECK(asked.listener == listener && has_pdata(p.cm, asked.cid, 56, "hello"));
    CHECK(rcep_accept(p.cm, now, asked.cid, &reply) == 0 && carry(p, a, now) == 1);
    CHECK(next(a.cm, RCEP_EVENT_REPLY).cid == active && has_pdata(a.cm, active, 196, "welcome"));
    rcep_qp_attrs attrs;
    CHECK(rcep_get_qp_attrs(a.cm, active, &attrs, sizeof attrs) == 0);
    CHECK(attrs.dest_qp_num == 0x22 && attrs.rq_psn == 100 && attrs.sq_psn == 200 && attrs.path_mtu == 2048);
    CHECK(attrs.dgid[15] == 2 && attrs.traffic_class == 104 && attrs.retry_cnt == 7);

    // As MADs this time. A route is from its own end, so the ends change places.
    rcep_route route, back;
    CHECK(rcep_confirm(a.cm, now, active) == 0 && rcep_get_route(p.cm, asked.cid, &back, sizeof back) == 0);
    CHECK(rcep_poll_mad(a.cm, &route, sizeof route, packet, RCEP_MAD_LEN) == RCEP_MAD_LEN);
    CHECK(memcmp(route.local_gid, back.remote_gid, 16) == 0);
    CHECK(rcep_handle_mad(p.cm, now, &back, packet, RCEP_MAD_LEN) == 0);
    next(a.cm, RCEP_EVENT_ESTABLISHED), next(p.cm, RCEP_EVENT_ESTABLISHED);

    CHECK(rcep_disconnect(a.cm, now, active) == 0 && carry(a, p, now) == 1);
    CHECK(next(p.cm, RCEP_EVENT_ENDED).outcome == RCEP_OUTCOME_DISCONNECTED);
    CHECK(rcep_destroy(p.cm, now, asked.cid) == 0 && carry(p, a, now) == 1);
    CHECK(next(a.cm, RCEP_EVENT_ENDED).outcome == RCEP_OUTCOME_DISCONNECTED);
    free(a.memory), free(p.memory);
}

static void each_mistake_has_its_code_and_its_words(void) {
    side a = bare(1, 1, 1);
    rcep_params params = offer(0x11, "");
    rcep_cid cid, other;
    rcep_event event;
    char text[200];
    CHECK(rcep_confirm(NULL, 0, 1) == RCEP_ERR_NULL && rcep_next_deadline(NULL) == UINT64_MAX);
    CHECK(rcep_connect(a.cm, 0, CLIENT, SERVER, NULL, &cid) == RCEP_ERR_NULL);
    CHECK(rcep_connect(a.cm, 0, CLIENT, SERVER, &params, NULL) == RCEP_ERR_NULL);
    params.pdata = text, params.pdata_len = 57;
    memset(text, 0, sizeof text);
    CHECK(rcep_connect(a.cm, 0, CLIENT, SERVER, &params, &cid) == RCEP_ERR_TOO_LONG);
    params = offer(1 << 24, "");
    CHECK(rcep_connect(a.cm, 0, CLIENT, SERVER, &params, &cid) == RCEP_ERR_INVALID);
    CHECK(strstr(rcep_last_error(a.cm, text, sizeof text), "qpn: ") && strlen(rcep_last_error(a.cm, text, 4)) == 3);

    // A program that was built for a later release works, until it sets a field that is new.
    struct { rcep_params known; uint64_t newer; } later;
    CHECK(rcep_params_init(&later.known, sizeof later, 0x11) == 0 && later.newer == 0);
    CHECK(rcep_connect(a.cm, 0, CLIENT, SERVER, &later.known, &cid) == 0);
    later.newer = 1;
    CHECK(rcep_connect(a.cm, 0, CLIENT, SERVER, &later.known, &other) == RCEP_ERR_INVALID);

    CHECK(rcep_poll_packet(a.cm, text, sizeof text) == RCEP_ERR_SHORT_BUFFER);
    CHECK(rcep_poll_event(a.cm, &event, 8) == RCEP_ERR_SHORT_BUFFER);
    CHECK(rcep_confirm(a.cm, 0, cid) == RCEP_ERR_WRONG_STATE && rcep_process(a.cm, 0) == RCEP_ERR_INVALID);
    params = offer(0x12, "");
    CHECK(rcep_connect(a.cm, 0, CLIENT, SERVER, &params, &other) == RCEP_ERR_NO_ROOM);
    CHECK(rcep_destroy(a.cm, 0, cid) == 0);
    uint8_t packet[RCEP_MAX_PACKET];
    while (rcep_poll_packet(a.cm, packet, sizeof packet) > 0) {}
    CHECK(rcep_connect(a.cm, 0, CLIENT, SERVER, &params, &other) == 0 && other != cid);
    CHECK(rcep_destroy(a.cm, 0, cid) == RCEP_ERR_UNKNOWN_CID && rcep_destroy(a.cm, 0, 0) == RCEP_ERR_UNKNOWN_CID);
    CHECK(rcep_destroy(a.cm, 0, UINT64_MAX) == RCEP_ERR_UNKNOWN_CID);
    CHECK(rcep_listen(a.cm, SERVER, &cid) == 0 && rcep_listen_service(a.cm, 5, &other) == RCEP_ERR_NO_ROOM);
    for (int code = -12; code < 0; code++) CHECK(strcmp(rcep_strerror(code), rcep_strerror(-99)) != 0);
    free(a.memory);
}

// The server takes as many as it has room for, from peers that never stop asking, and keeps working.
static void a_full_manager_refuses_and_recovers(uint32_t room, uint32_t listeners, uint32_t keepalive_ms) {
    side a = bare(1, 2 * room + 8, 0), p = bare_with(2, room, listeners, keepalive_ms, 0);
    rcep_cid cid, listener, *held = (rcep_cid *)calloc(room, sizeof *held);
    rcep_event event;
    uint32_t up = 0;
    for (uint32_t service = 1; service < listeners; service++) CHECK(rcep_listen_service(p.cm, service, &cid) == 0);
    CHECK(rcep_listen(p.cm, SERVER, &listener) == 0);
    for (uint32_t n = 0; n < 2 * room + 8; n++) {
        rcep_params params = offer(n + 2, "hello");
        CHECK(rcep_connect(a.cm, 0, rcep_ipv4(10, 0, n >> 8, n, 1), SERVER, &params, &cid) == 0);
        if (carry(a, p, 0) == 0 || rcep_poll_event(p.cm, &event, sizeof event) == 0) continue;
        CHECK(up < room && rcep_accept(p.cm, 0, held[up++] = event.cid, &params) == 0 && carry(p, a, 0) == 1);
        CHECK(rcep_confirm(a.cm, 0, next(a.cm, RCEP_EVENT_REPLY).cid) == 0 && carry(a, p, 0) == 1);
        next(a.cm, RCEP_EVENT_ESTABLISHED), next(p.cm, RCEP_EVENT_ESTABLISHED);
    }
    CHECK(up == room);

    // Now anything, in any order, with events and packets often left where they are.
    uint64_t now = 0;
    srand(room);
    for (uint32_t step = 0; step < 20000; step++) {
        side one = rand() % 2 ? a : p, other = one.cm == a.cm ? p : a;
        rcep_params params = offer(rand() % 5000 + 2, "again");
        int result = 0;
        switch (rand() % 8) {
        case 0: result = rcep_connect(a.cm, now, rcep_ipv4(10, 1, 0, rand() % 4, 1), SERVER, &params, &cid); break;
        case 1: case 2: carry(one, other, now); break;
        case 3: result = rcep_handle_timeout(one.cm, now += SECOND / 2); break;
        case 4: rcep_destroy(p.cm, now, held[rand() % room]); break;
        case 5: if (rand() % 50 == 0 && rcep_destroy(p.cm, now, listener) == 0) CHECK(rcep_listen(p.cm, SERVER, &listener) == 0); break;
        default:
            if (rcep_poll_event(one.cm, &event, sizeof event) != 1) break;
            if (event.kind == RCEP_EVENT_REQUEST) result = rcep_accept(one.cm, now, event.cid, &params);
            if (event.kind == RCEP_EVENT_REPLY) result = rcep_confirm(one.cm, now, event.cid);
            if (event.kind == RCEP_EVENT_ESTABLISHED) result = rcep_disconnect(one.cm, now, event.cid);
            if (event.kind == RCEP_EVENT_ENDED || result < 0) CHECK(rcep_destroy(one.cm, now, event.cid) == 0);
        }
        CHECK(result == 0 || result == RCEP_ERR_NO_ROOM || result == RCEP_ERR_WRONG_STATE);
    }
    free(a.memory), free(p.memory), free(held);
}

static uint64_t counter(rcep_manager *cm, const char *wanted) {
    char name[RCEP_MAX_COUNTER_NAME];
    uint64_t value, found = UINT64_MAX;
    for (size_t index = 0; rcep_get_counter(cm, index, name, sizeof name, &value) == 1; index++) {
        CHECK(strlen(name) < sizeof name - 1);
        if (strcmp(name, wanted) == 0) found = value;
    }
    return found;
}

static void a_silent_peer_is_noticed_and_counted(void) {
    side a = bare_with(1, 1, 0, 1000, 0), p = bare(2, 1, 1);
    rcep_params params = offer(0x11, "");
    rcep_cid listener, cid;
    rcep_event event;
    rcep_qp_attrs attrs;
    params.qp_type = RCEP_QP_UC;
    CHECK(rcep_listen_service(p.cm, 0x013f0000 + 7471, &listener) == 0 && rcep_set_user(p.cm, listener, &p) == 0);
    CHECK(rcep_connect(a.cm, 0, CLIENT, SERVER, &params, &cid) == 0 && rcep_set_user(a.cm, cid, &a) == 0 && carry(a, p, 0) == 1);
    event = next(p.cm, RCEP_EVENT_REQUEST);
    CHECK(rcep_get_user(p.cm, event.listener) == &p && !rcep_get_user(p.cm, event.cid));
    CHECK(rcep_get_qp_attrs(p.cm, event.cid, &attrs, sizeof attrs) == 0 && attrs.qp_type == RCEP_QP_UC && attrs.udp_sport == 0xc3c0);
    CHECK(rcep_accept(p.cm, 0, event.cid, &params) == 0 && carry(p, a, 0) == 1);
    CHECK(rcep_confirm(a.cm, 0, next(a.cm, RCEP_EVENT_REPLY).cid) == 0 && next(a.cm, RCEP_EVENT_ESTABLISHED).why == 0);
    for (uint8_t lost[RCEP_MAX_PACKET]; rcep_poll_event(a.cm, &event, sizeof event) == 0; rcep_poll_packet(a.cm, lost, sizeof lost))
        CHECK(rcep_next_deadline(a.cm) < 60 * SECOND && rcep_handle_timeout(a.cm, rcep_next_deadline(a.cm)) == 0);
    CHECK(event.outcome == RCEP_OUTCOME_DISCONNECTED && event.why == RCEP_WHY_KEEPALIVE && rcep_get_user(a.cm, event.cid) == &a);
    CHECK(counter(a.cm, "rx.rep") == 1 && counter(a.cm, "rx.req") == 0);
    CHECK(rcep_destroy(a.cm, 0, cid) == 0 && !rcep_get_user(a.cm, cid) && rcep_set_user(a.cm, cid, &a) == RCEP_ERR_UNKNOWN_CID);
    free(a.memory), free(p.memory);
}

static void a_request_is_refused_for_its_mtu_or_with_a_reason_of_ours(void) {
    side large = bare(1, 2, 1), small = bare_with(2, 2, 1, 0, 512);
    rcep_params params = offer(0x11, "");
    rcep_qp_attrs attrs;
    rcep_cid cid;
    CHECK(rcep_listen(small.cm, SERVER, &cid) == 0 && rcep_connect(large.cm, 0, CLIENT, SERVER, &params, &cid) == 0);
    CHECK(carry(large, small, 0) == 1 && carry(small, large, 0) == 1 && next(large.cm, RCEP_EVENT_ENDED).reject_reason == 26);
    CHECK(rcep_listen(large.cm, CLIENT, &cid) == 0 && rcep_connect(small.cm, 0, SERVER, CLIENT, &params, &cid) == 0);
    CHECK(carry(small, large, 0) == 1 && rcep_get_qp_attrs(large.cm, cid = next(large.cm, RCEP_EVENT_REQUEST).cid, &attrs, sizeof attrs) == 0);
    CHECK(attrs.path_mtu == 512 && rcep_reject_with(large.cm, 0, cid, 1, NULL, 0) == 0 && carry(large, small, 0) == 1);
    CHECK(next(small.cm, RCEP_EVENT_ENDED).reject_reason == 1);
    free(large.memory), free(small.memory);
}

static void a_lookup_is_answered_or_refused(void) {
    side a = bare(1, 2, 0), p = bare(2, 2, 1);
    rcep_params question = offer(0, "who"), answer = offer(0x33, "me");
    rcep_cid cid;
    uint32_t qpn, qkey;
    CHECK(rcep_listen_for_lookups(p.cm, SERVER, &cid) == 0);
    CHECK(rcep_resolve(a.cm, 0, CLIENT, SERVER, &question, &cid) == 0 && carry(a, p, 0) == 1);
    rcep_cid asked = next(p.cm, RCEP_EVENT_LOOKUP).cid;
    CHECK(has_pdata(p.cm, asked, 180, "who") && rcep_answer(p.cm, 0, asked, &answer, 77) == 0 && carry(p, a, 0) == 1);
    CHECK(next(a.cm, RCEP_EVENT_ENDED).outcome == RCEP_OUTCOME_RESOLVED && has_pdata(a.cm, cid, 136, "me"));
    CHECK(rcep_get_answer(a.cm, cid, &qpn, &qkey) == 0 && qpn == 0x33 && qkey == 77);
    CHECK(rcep_destroy(p.cm, 0, next(p.cm, RCEP_EVENT_ENDED).cid) == 0);

    CHECK(rcep_resolve(a.cm, 0, CLIENT, SERVER, &question, &cid) == 0 && carry(a, p, 0) == 1);
    CHECK(rcep_refuse_lookup(p.cm, 0, next(p.cm, RCEP_EVENT_LOOKUP).cid, NULL, 0) == 0 && carry(p, a, 0) == 1);
    rcep_event ended = next(a.cm, RCEP_EVENT_ENDED);
    CHECK(ended.outcome == RCEP_OUTCOME_UNRESOLVED && ended.reject_reason == 2);
    CHECK(rcep_get_answer(a.cm, cid, &qpn, &qkey) == RCEP_ERR_WRONG_STATE);
    free(a.memory), free(p.memory);
}

static void udp_payloads_are_carried_and_a_stacks_packet_is_sealed(void) {
    side a = bare(1, 1, 0), p = bare(2, 1, 1);
    rcep_address from = rcep_ipv4(192, 0, 2, 1, RCEP_UDP_PORT), to = rcep_ipv4(192, 0, 2, 2, RCEP_UDP_PORT);
    // These headers have an identification and a UDP checksum, and allow fragments.
    uint8_t packet[28 + RCEP_UDP_LEN] = {0x45, 0, 1, 52, 0, 7, 0, 0, 255, 17, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2, 18, 183, 18, 183, 1, 32, 9, 9};
    rcep_params params = offer(0x11, "");
    rcep_route route;
    rcep_cid cid;
    CHECK(rcep_listen(p.cm, SERVER, &cid) == 0 && rcep_connect(a.cm, 0, CLIENT, SERVER, &params, &cid) == 0);
    CHECK(rcep_poll_udp(a.cm, &route, sizeof route, packet + 28, RCEP_UDP_LEN) == RCEP_UDP_LEN && route.remote_gid[15] == 2);
    CHECK(rcep_handle_udp(p.cm, 0, CLIENT, to, packet + 28, RCEP_UDP_LEN) == RCEP_ERR_BAD_ICRC);
    CHECK(rcep_handle_udp(p.cm, 0, from, to, packet + 28, RCEP_UDP_LEN) == 0 && next(p.cm, RCEP_EVENT_REQUEST).listener);
    CHECK(rcep_handle_packet(p.cm, 0, packet, sizeof packet) == RCEP_ERR_BAD_ICRC);
    CHECK(rcep_seal(packet, sizeof packet) == 0 && rcep_handle_packet(p.cm, 0, packet, sizeof packet) == 0);
    packet[23] = 53;
    CHECK(rcep_seal(packet, sizeof packet) == RCEP_ERR_NOT_CM && rcep_seal(NULL, 9) == RCEP_ERR_NULL);
    free(a.memory), free(p.memory);
}

static rcep_event polled(rcep_manager *cm, uint32_t kind) {
    rcep_event event;
    while (rcep_poll_event(cm, &event, sizeof event) == 0) {
        struct pollfd watched = {rcep_fd(cm), POLLIN, 0};
        CHECK(poll(&watched, 1, rcep_timeout_ms(cm)) >= 0 && rcep_process(cm, 0) == 0);
    }
    CHECK(event.kind == kind);
    return event;
}

static void an_endpoint_is_polled_and_passes_on_a_refusal(void) {
    rcep_address here = rcep_ipv4(127, 0, 0, 1, 7471);
    rcep_params params = offer(0x11, "me");
    rcep_manager *cm;
    rcep_config config;
    rcep_cid listener, cid;
    char text[200];
    rcep_config_init(&config, sizeof config);
    config.udp_port = 0;
    CHECK(rcep_open(&cm, RCEP_VIA_UDP, rcep_ipv4(203, 0, 113, 77, 0), &config) == RCEP_ERR_IO);
    CHECK(strstr(rcep_last_error(NULL, text, sizeof text), "203.0.113.77"));
    CHECK(rcep_open(&cm, 9, here, &config) == RCEP_ERR_INVALID && strstr(rcep_last_error(NULL, text, sizeof text), "RCEP_VIA_"));
    CHECK(rcep_open(&cm, RCEP_VIA_UDP, here, &config) == 0 && rcep_listen(cm, here, &listener) == 0);
    CHECK(rcep_listen(cm, here, &cid) == RCEP_ERR_IN_USE && rcep_connect(cm, 0, here, here, &params, &cid) == 0);
    rcep_cid asked = polled(cm, RCEP_EVENT_REQUEST).cid;
    CHECK(rcep_get_pdata(cm, asked, text, 55) == RCEP_ERR_SHORT_BUFFER);
    CHECK(rcep_reject(cm, 0, asked, "no", 2) == 0 && rcep_destroy(cm, 0, asked) == 0);
    rcep_event ended = polled(cm, RCEP_EVENT_ENDED);
    CHECK(ended.outcome == RCEP_OUTCOME_REJECTED && ended.reject_reason == 28 && has_pdata(cm, cid, 148, "no"));
    CHECK(rcep_close(cm) == 0);
}

static void the_timers_reach_both_qps_and_errors_have_the_names_of_c(void) {
    side a = bare(1, 1, 0), p = bare(2, 1, 1);
    rcep_params request = offer(0x11, ""), reply = offer(0x22, "");
    rcep_cid listener, active;
    rcep_qp_attrs attrs;
    char text[200];
    request.ack_timeout = 32;
    CHECK(rcep_listen(p.cm, SERVER, &listener) == 0 && rcep_connect(a.cm, 0, CLIENT, SERVER, &request, &active) == RCEP_ERR_INVALID);
    CHECK(strstr(rcep_last_error(a.cm, text, sizeof text), "ack_timeout: "));
    request.ack_timeout = 9, request.packet_life = 8, request.service_level = 3;
    CHECK(rcep_connect(a.cm, 0, CLIENT, SERVER, &request, &active) == 0 && carry(a, p, 0) == 1);
    CHECK(rcep_next_deadline(a.cm) < 44 * SECOND / 10);  // With the default packet life, it is 4.8 s.
    CHECK(rcep_confirm(a.cm, 0, active) == RCEP_ERR_WRONG_STATE);
    CHECK(!strcmp(rcep_last_error(a.cm, text, sizeof text),
                  "cannot confirm now: wait for the RCEP_EVENT_REPLY event, or withdraw the request with rcep_reject"));
    CHECK(rcep_connect(a.cm, 0, CLIENT, SERVER, &request, &listener) == RCEP_ERR_NO_ROOM);
    CHECK(strstr(rcep_last_error(a.cm, text, sizeof text), "rcep_config.max_connections"));
    rcep_cid asked = next(p.cm, RCEP_EVENT_REQUEST).cid;
    CHECK(rcep_get_qp_attrs(p.cm, asked, &attrs, sizeof attrs) == 0 && attrs.timeout == 9 && attrs.sl == 3);
    CHECK(rcep_accept(p.cm, 0, asked, &reply) == 0 && carry(p, a, 0) == 1);
    CHECK(rcep_get_qp_attrs(a.cm, active, &attrs, sizeof attrs) == 0 && attrs.timeout == 9 && attrs.sl == 3);
    free(a.memory), free(p.memory);
}

static void every_connection_of_a_full_manager_can_be_delayed(void) {
    side a = bare(1, 8, 0), p = bare(2, 8, 1);
    rcep_cid listener, active[8], asked[8];
    CHECK(rcep_listen(p.cm, SERVER, &listener) == 0);
    for (int n = 0; n < 8; n++) {
        rcep_params request = offer(0x11 + n, "");
        CHECK(rcep_connect(a.cm, 0, CLIENT, SERVER, &request, &active[n]) == 0 && carry(a, p, 0) == 1);
        asked[n] = next(p.cm, RCEP_EVENT_REQUEST).cid;
        CHECK(rcep_delay(p.cm, 0, asked[n], 23) == 0 && carry(p, a, 0) == 1);
    }
    CHECK(rcep_next_deadline(a.cm) > 34 * SECOND);
    for (int n = 0; n < 8; n++) {
        rcep_params reply = offer(0x22 + n, "");
        CHECK(rcep_accept(p.cm, 0, asked[n], &reply) == 0 && carry(p, a, 0) == 1);
        next(a.cm, RCEP_EVENT_REPLY);
        CHECK(rcep_delay(a.cm, 0, active[n], 23) == 0 && carry(a, p, 0) == 1);
    }
    for (int n = 0; n < 8; n++) {
        CHECK(rcep_confirm(a.cm, 0, active[n]) == 0 && carry(a, p, 0) == 1);
        next(a.cm, RCEP_EVENT_ESTABLISHED), next(p.cm, RCEP_EVENT_ESTABLISHED);
    }
    free(a.memory), free(p.memory);
}

static void a_backlog_holds_and_an_mra_can_be_withheld(uint8_t sends_mra) {
    static char memory[RCEP_MEMORY(8, 1)];
    uint8_t seed[16] = {2};
    side a = bare(1, 8, 0), p = {NULL, NULL};
    rcep_params first = offer(0x11, ""), second = offer(0x12, "");
    rcep_config config;
    rcep_qp_attrs attrs;
    rcep_event event;
    rcep_cid cid;
    rcep_config_init(&config, sizeof config);
    config.backlog = 1, config.min_rnr_timer = 12, config.sends_mra = sends_mra;
    CHECK(rcep_manager_init(&p.cm, &config, seed, memory, sizeof memory) == 0 && rcep_listen(p.cm, SERVER, &cid) == 0);
    CHECK(rcep_connect(a.cm, 0, CLIENT, SERVER, &first, &cid) == 0 && carry(a, p, 0) == 1);
    CHECK(rcep_connect(a.cm, SECOND, CLIENT, SERVER, &second, &cid) == 0 && carry(a, p, SECOND) == 1);
    cid = next(p.cm, RCEP_EVENT_REQUEST).cid;
    CHECK(rcep_poll_event(p.cm, &event, sizeof event) == 0);
    CHECK(rcep_get_qp_attrs(p.cm, cid, &attrs, sizeof attrs) == 0 && attrs.min_rnr_timer == 12);
    uint64_t now = rcep_next_deadline(a.cm);
    CHECK(rcep_handle_timeout(a.cm, now) == 0 && carry(a, p, now) == 1 && carry(p, a, now) == sends_mra);
    free(a.memory);
}

// A SEND of "hello" to QP 0x22.
static const uint8_t SEND[] = {4, 0, 0xff, 0xff, 0, 0, 0, 0x22, 0x80, 0, 0, 7, 'h', 'e', 'l', 'l', 'o'};

static void a_data_packet_is_sealed_and_checked(void) {
    uint8_t packet[52] = {0x45, 0, 0, 52, 0x12, 0x34, 0, 0, 64, 17, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2, 0xc0, 0, 0x12, 0xb7, 0, 32, 9, 9};
    memcpy(packet + 28, SEND, sizeof SEND);
    packet[29] = 3 << 4;
    CHECK(rcep_check_data(packet, sizeof packet) == RCEP_ERR_BAD_ICRC && rcep_seal_data(packet, sizeof packet) == 0);
    CHECK(rcep_check_data(packet, sizeof packet) == 28 && packet[26] == 0 && packet[27] == 0);
    unsigned sum = 0;
    for (int n = 0; n < 20; n += 2) sum += packet[n] << 8 | packet[n + 1];
    CHECK(sum % 0xffff == 0 && rcep_seal_data(packet, 40) == RCEP_ERR_NOT_CM && rcep_seal_data(NULL, 52) == RCEP_ERR_NULL);
}

static void an_endpoint_records_and_shares_its_port(void) {
    rcep_address here = rcep_ipv4(127, 0, 0, 1, 7471);
    rcep_params params = offer(0x11, "");
    rcep_manager *cm;
    rcep_config config;
    rcep_route route, from;
    rcep_cid listener, cid;
    uint8_t packet[RCEP_MAX_DATA];
    const char *path = "api-test.pcap";
    rcep_config_init(&config, sizeof config);
    config.udp_port = 0;
    CHECK(rcep_open_recording(&cm, RCEP_VIA_UDP, here, &config, "no/such/folder") == RCEP_ERR_IO);
    CHECK(rcep_open_recording(&cm, RCEP_VIA_UDP, here, &config, path) == 0 && rcep_listen(cm, here, &listener) == 0);
    CHECK(rcep_poll_data(cm, &from, sizeof from, packet, sizeof packet) == RCEP_ERR_INVALID && rcep_share_port(cm, 2) == 0);
    CHECK(rcep_connect(cm, 0, here, here, &params, &cid) == 0 && rcep_get_route(cm, cid, &route, sizeof route) == 0);
    CHECK(rcep_send_data(cm, &route, SEND, 11) == RCEP_ERR_INVALID);
    for (int n = 0; n < 3; n++) CHECK(rcep_send_data(cm, &route, SEND, sizeof SEND) == 0);
    polled(cm, RCEP_EVENT_REQUEST);
    for (int n = 0; n < 2; n++) {
        CHECK(rcep_poll_data(cm, &from, sizeof from, packet, sizeof packet) == sizeof SEND);
        CHECK(!memcmp(packet + 2, SEND + 2, sizeof SEND - 2) && !memcmp(from.remote_gid, here.ip, 16));
    }
    CHECK(rcep_poll_data(cm, &from, sizeof from, packet, sizeof packet) == 0);
    // The file has its header, and the REQ as it left and as it arrived.
    FILE *file = fopen(path, "rb");
    CHECK(file && fread(packet, 1, sizeof packet, file) == 24 + 2 * (16 + 308));
    CHECK(fclose(file) == 0 && remove(path) == 0 && rcep_close(cm) == 0);
}

int main(void) {
    the_timers_reach_both_qps_and_errors_have_the_names_of_c();
    every_connection_of_a_full_manager_can_be_delayed();
    a_backlog_holds_and_an_mra_can_be_withheld(0), a_backlog_holds_and_an_mra_can_be_withheld(1);
    a_data_packet_is_sealed_and_checked();
    an_endpoint_records_and_shares_its_port();
    a_lost_request_is_repeated_and_the_connection_comes_up_and_ends();
    each_mistake_has_its_code_and_its_words();
    const uint32_t sizes[][2] = {{1, 1}, {3, 5}, {8, 1}, {9, 2}, {17, 33}, {129, 1}, {1025, 1}};
    for (size_t n = 0; n < sizeof sizes / sizeof *sizes; n++)
        for (uint32_t keepalive_ms = 0; keepalive_ms <= 9000; keepalive_ms += 9000)
            a_full_manager_refuses_and_recovers(sizes[n][0], sizes[n][1], keepalive_ms);
    a_silent_peer_is_noticed_and_counted();
    a_request_is_refused_for_its_mtu_or_with_a_reason_of_ours();
    a_lookup_is_answered_or_refused();
    udp_payloads_are_carried_and_a_stacks_packet_is_sealed();
    // These sizes are promised to last.
    CHECK(RCEP_MEMORY(8, 1) == 11984 + 264 * sizeof(void *) && RCEP_KEEPALIVE_MEMORY(8) == 1536 && rcep_version() == RCEP_VERSION);
    an_endpoint_is_polled_and_passes_on_a_refusal();
    puts("passed");
}
