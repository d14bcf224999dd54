// rdma-cep: the InfiniBand and RoCE connection manager. The manual's page is docs/c.md.
//
// A function that gives an int gives a negative RCEP_ERR_ code if it fails, and has then changed nothing.
// Pointers may be null, which is an error, and must otherwise be valid for the size that goes with them.
// Times are nanoseconds on any monotonic clock. One manager must be in one call at a time.
//
// This file is generated from bindings/c/src. `UPDATE_HEADER=1 cargo test -p rdma-cep-c` writes it.

#ifndef RDMA_CEP_H
#define RDMA_CEP_H

#include <stddef.h>
#include <stdint.h>

// What rcep_manager_size gives, for a static buffer. A buffer of this size works with every later release.
#define RCEP_MEMORY(connections, listeners) \
    (2960 + 136 * sizeof(void *) + (1112 + 16 * sizeof(void *)) * (connections) + 128 * (listeners))
// What a manager with a keepalive needs besides. It is as lasting.
#define RCEP_KEEPALIVE_MEMORY(connections) (512 + 128 * (connections))

// The room that any data packet needs: its BTH, its other headers, and the largest path MTU.
#define RCEP_MAX_DATA 4172

// RoCEv2 from a plain UDP socket.
#define RCEP_VIA_UDP 1

// QP 1 of an RDMA port, with ib_cm unloaded.
#define RCEP_VIA_UMAD 2

// A pointer is null.
#define RCEP_ERR_NULL -1

// A buffer or a structure is too small.
#define RCEP_ERR_SHORT_BUFFER -2

// The cid was never given out, or has been destroyed.
#define RCEP_ERR_UNKNOWN_CID -3

// The connection's state does not allow the call.
#define RCEP_ERR_WRONG_STATE -4

// The private data does not fit the message.
#define RCEP_ERR_TOO_LONG -5

// A limit is reached.
#define RCEP_ERR_NO_ROOM -6

// The port or the service has a listener.
#define RCEP_ERR_IN_USE -7

// A value is out of range, or makes no sense.
#define RCEP_ERR_INVALID -8

// The packet is not a MAD for QP 1. It may be for your data path.
#define RCEP_ERR_NOT_CM -9

// The packet's ICRC is wrong.
#define RCEP_ERR_BAD_ICRC -10

// The system refused, or the transport is dead.
#define RCEP_ERR_IO -11

// A fault in this library. The manager can only be closed.
#define RCEP_ERR_INTERNAL -12

// A request reached a listener. Call `rcep_accept` or `rcep_reject`.
#define RCEP_EVENT_REQUEST 1

// The peer accepted. Ready the QP and call `rcep_confirm`, or call `rcep_reject`.
#define RCEP_EVENT_REPLY 2

// The connection is up.
#define RCEP_EVENT_ESTABLISHED 3

// The final event, of which each connection has exactly one. Call `rcep_destroy`.
#define RCEP_EVENT_ENDED 4

// After the end, if the cid is still held: no packet is left, so the QP may be used again.
#define RCEP_EVENT_TIMEWAIT_EXIT 5

// A look-up reached a listener. Call `rcep_answer` or `rcep_refuse_lookup`.
#define RCEP_EVENT_LOOKUP 6

// One side disconnected.
#define RCEP_OUTCOME_DISCONNECTED 1

// The peer's application refused. Its private data can be read.
#define RCEP_OUTCOME_REJECTED 2

// The peer's CM refused, as with reason 8 when nothing listens.
#define RCEP_OUTCOME_REFUSED 3

// The peer answered none of the retries.
#define RCEP_OUTCOME_UNREACHABLE 4

// `timeout_ms` passed.
#define RCEP_OUTCOME_TIMED_OUT 5

// We rejected or withdrew.
#define RCEP_OUTCOME_CANCELLED 6

// The subnet administrator gave no path.
#define RCEP_OUTCOME_NO_PATH 7

// The look-up has found its service. Call `rcep_get_answer`.
#define RCEP_OUTCOME_RESOLVED 8

// The look-up was refused.
#define RCEP_OUTCOME_UNRESOLVED 9

// The peer disconnected.
#define RCEP_WHY_PEER 1

// We disconnected, and the peer answered.
#define RCEP_WHY_US 2

// We disconnected, and the peer never answered.
#define RCEP_WHY_NO_ANSWER 3

// The peer offered its QP again, as after a reboot, so it has forgotten the connection.
#define RCEP_WHY_STALE 4

// The peer stopped answering the keepalive.
#define RCEP_WHY_KEEPALIVE 5

// The Q_Key of librdmacm's datagram QPs.
#define RCEP_RDMA_CM_QKEY 19088743

// The size of a MAD.
#define RCEP_MAD_LEN 256

// The size of the longest packet, which is one over IPv6.
#define RCEP_MAX_PACKET 328

// The longest private data that `rcep_get_pdata` gives.
#define RCEP_MAX_PDATA 224

// The room that any counter's name needs, with its final zero.
#define RCEP_MAX_COUNTER_NAME 48

// The release that this header belongs to, as 10,000 times its first number, 100 times its second, and
// its third.
#define RCEP_VERSION 100

// In `rcep_params.psn`: draw one.
#define RCEP_RANDOM_PSN 4294967295

// In `rcep_params.ack_timeout`, `packet_life` and `service_level`: what the path gives.
#define RCEP_FROM_PATH 255

// Reliable connected, the default.
#define RCEP_QP_RC 0

// Unreliable connected.
#define RCEP_QP_UC 1

// Extended reliable connected.
#define RCEP_QP_XRC 2

// The UDP port of RoCEv2.
#define RCEP_UDP_PORT 4791

// The size of the UDP payload that carries a MAD.
#define RCEP_UDP_LEN 280

// A connection manager: a bare one, or on Linux an endpoint.
typedef struct rcep_manager rcep_manager;

// An IP address or a GID, and an rdma_cm port.
typedef struct rcep_address {
  // In network order. IPv4 is written ::ffff:a.b.c.d, as `rcep_ipv4` does.
  uint8_t ip[16];
  // In the machine's own order.
  uint16_t port;
} rcep_address;

// Names a connection or a listener. It is never 0, and a stale one is an error.
typedef uint64_t rcep_cid;

// The parameters of a connect, an accept, a look-up or its answer. Begin with `rcep_params_init`.
typedef struct rcep_params {
  // The size of this structure.
  uint32_t size;
  // Our QP.
  uint32_t qpn;
  // The first PSN that our QP expects. Default `RCEP_RANDOM_PSN`.
  uint32_t psn;
  // Connect and look-up: how long to wait for the reply. By default 0: until the retries run out.
  uint32_t timeout_ms;
  // Private data: up to 56 bytes in a connect to an IP address, 92 in another, and 196 in an accept.
  const void *pdata;
  // Its length.
  size_t pdata_len;
  // Connect: the path MTU in bytes. By default 0: the path's own, or else 1024.
  uint16_t mtu;
  // How many reads and atomics we serve at once. Default 16.
  uint8_t responder_resources;
  // How many reads and atomics we have outstanding. Default 16.
  uint8_t initiator_depth;
  // Connect: the retry count of both QPs. Default 7.
  uint8_t retry_count;
  // The RNR retry count of the peer's QP. Default 7.
  uint8_t rnr_retry_count;
  // Connect: the traffic class, which is IP's type of service. By default 0: the path's own.
  uint8_t traffic_class;
  // Connect: one of `RCEP_QP_`.
  uint8_t qp_type;
  // Connect: how long both QPs wait for an ACK, as 4.096 us times two to this power. Default
  // `RCEP_FROM_PATH`: it follows from the packet life and the adapters' ACK delays.
  uint8_t ack_timeout;
  // Connect: how long a packet can live on the path, as such a power. Default `RCEP_FROM_PATH`,
  // which on RoCE is 16, 268 ms.
  uint8_t packet_life;
  // Connect: the service level, which on a VLAN is the priority. Default `RCEP_FROM_PATH`.
  uint8_t service_level;
  // Whether we have end-to-end flow control. Default 1.
  uint8_t flow_control;
  // Whether our QP uses a shared receive queue. Default 0.
  uint32_t srq;
} rcep_params;

// The addresses of the packet round a MAD, from our end whichever way it goes. Begin with zeros, and
// set `size`.
typedef struct rcep_route {
  // The size of this structure.
  uint32_t size;
  // The flow label.
  uint32_t flow_label;
  // Our GID, which on RoCEv2 is an IP address.
  uint8_t local_gid[16];
  // The peer's, or zeros for an InfiniBand packet that has no global route header.
  uint8_t remote_gid[16];
  // Our LID, or 0 on RoCE.
  uint16_t local_lid;
  // The peer's LID, or 0 on RoCE.
  uint16_t remote_lid;
  // The partition. 0 stands for the default one.
  uint16_t pkey;
  // The service level.
  uint8_t service_level;
  // The traffic class.
  uint8_t traffic_class;
  // The hop limit of a global route header.
  uint32_t hop_limit;
} rcep_route;

// The settings of a manager. Begin with `rcep_config_init`.
typedef struct rcep_config {
  // The size of this structure.
  uint32_t size;
  // The most connections, with those that have ended and still linger. By default 0, which is 8
  // for a bare manager and two million for an endpoint.
  uint32_t max_connections;
  // The GUID that peers know us by. By default 0: the adapter's, or else a random one.
  uint64_t ca_guid;
  // The most listeners that a bare manager has memory for. Default 1.
  uint32_t max_listeners;
  // An endpoint's UDP port, and its peers'. Default 4791.
  uint16_t udp_port;
  // How long either side may take to answer: 4.096 us times two to this power. Default 20, 4.3 s.
  uint8_t response_timeout;
  // How often a message is repeated, up to 15. Default 15.
  uint8_t max_cm_retries;
  // How often to probe each connected peer. If one stops answering, its connections end. A bare
  // manager then needs `RCEP_KEEPALIVE_MEMORY` too. By default 0: never.
  uint32_t keepalive_ms;
  // The largest path MTU that our QPs can take, in bytes. We offer no more, and refuse a request for
  // more. By default 0: any, or for an endpoint what its interface carries.
  uint16_t max_mtu;
  // 1 repeats a REQ or a DREQ after a few round trips, once the peer has been timed, and 0 only at the
  // protocol's interval. Default 1.
  uint16_t repeats_early;
  // The most requests that may wait for an answer at each listener. By default 0, which is 4096.
  uint32_t backlog;
  // The code of the wait that our QPs' RNR NAKs ask for, up to 31. Default 0, which is 655 ms.
  uint8_t min_rnr_timer;
  // How long our adapter may take to acknowledge a packet, as a power of two like
  // `response_timeout`. Default 15, 134 ms.
  uint8_t ca_ack_delay;
  // 1 sends an MRA when a peer repeats a message that you have not answered yet. With 0, only
  // `rcep_delay` sends one. Default 1.
  uint8_t sends_mra;
  // The time that such an MRA asks for, as a power of two. Default 24, 69 s.
  uint8_t service_timeout;
} rcep_config;

// Something happened to a connection. Later releases may add kinds and outcomes.
typedef struct rcep_event {
  // The connection. For a request, it is a new one.
  rcep_cid cid;
  // The listener that took its request, or 0 if we connected.
  rcep_cid listener;
  // One of `RCEP_EVENT_`.
  uint32_t kind;
  // If it ended, one of `RCEP_OUTCOME_`.
  uint16_t outcome;
  // If the peer's REJ ended it, the reason. For a look-up that was refused, the status.
  uint16_t reject_reason;
  // If it ended as disconnected, one of `RCEP_WHY_`.
  uint32_t why;
  // Always 0.
  uint32_t reserved;
} rcep_event;

// What the handshake settles about our QP, named as in `ibv_qp_attr`. What does not apply to its type is 0.
typedef struct rcep_qp_attrs {
  // The peer's QP.
  uint32_t dest_qp_num;
  // The first PSN to expect.
  uint32_t rq_psn;
  // The first PSN to send.
  uint32_t sq_psn;
  // The data's flow label.
  uint32_t flow_label;
  // Where the data goes: on RoCEv2, the peer's IP address.
  uint8_t dgid[16];
  // The peer's LID, or 0 on RoCE.
  uint16_t dlid;
  // The partition.
  uint16_t pkey;
  // The path MTU, in bytes.
  uint16_t path_mtu;
  // The data's traffic class.
  uint8_t traffic_class;
  // The data's service level.
  uint8_t sl;
  // The hop limit. On InfiniBand, 0 means no global route header.
  uint8_t hop_limit;
  // The code of the static rate.
  uint8_t static_rate;
  // The reads and atomics to serve at once.
  uint8_t max_dest_rd_atomic;
  // The reads and atomics to have outstanding.
  uint8_t max_rd_atomic;
  // The code of the wait that our RNR NAKs ask for.
  uint8_t min_rnr_timer;
  // The ACK timeout: 4.096 us times two to this power.
  uint8_t timeout;
  // How often to repeat a packet.
  uint8_t retry_cnt;
  // How often to repeat after an RNR NAK. 7 is for ever.
  uint8_t rnr_retry;
  // One of `RCEP_QP_`.
  uint16_t qp_type;
  // The UDP source port that Linux would give the data on RoCEv2, if there is a flow label.
  uint16_t udp_sport;
} rcep_qp_attrs;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Listens on an address, which may be a wildcard, and its port. Port 0 takes a free port, which
// `rcep_get_addresses` tells. Each request brings an `RCEP_EVENT_REQUEST`.
int rcep_listen(struct rcep_manager *manager, struct rcep_address address, rcep_cid *cid);

// Listens on a bare service ID.
int rcep_listen_service(struct rcep_manager *manager, uint64_t service_id, rcep_cid *cid);

// Sends a REQ from `local`, whose port may be any, or 0 for an ephemeral one, to `peer`.
// `RCEP_EVENT_REPLY` or `RCEP_EVENT_ENDED` follows. An endpoint finds its own address, and uses only
// the port of `local`.
int rcep_connect(struct rcep_manager *manager,
                 uint64_t now,
                 struct rcep_address local,
                 struct rcep_address peer,
                 const struct rcep_params *params,
                 rcep_cid *cid);

// Sends a REQ for a bare service ID along the 64 bytes of a PathRecord. One with the permissive LID or
// none is a RoCEv2 path, and any other an InfiniBand path.
int rcep_connect_path(struct rcep_manager *manager,
                      uint64_t now,
                      const uint8_t *path_record,
                      uint64_t service_id,
                      const struct rcep_params *params,
                      rcep_cid *cid);

// Accepts a request. The peer may send data as soon as it has the REP, so ready the QP first.
int rcep_accept(struct rcep_manager *manager, uint64_t now, rcep_cid cid, const struct rcep_params *params);

// Confirms a reply with an RTU, once the QP is ready. The connection is then up.
int rcep_confirm(struct rcep_manager *manager, uint64_t now, rcep_cid cid);

// Sends an MRA at once: the answer to the peer's request or reply may take 4.096 us times two to the
// power `service_timeout`.
int rcep_delay(struct rcep_manager *manager, uint64_t now, rcep_cid cid, uint8_t service_timeout);

// Says that data has arrived on an accepted connection, whose RTU may be lost.
int rcep_notify_established(struct rcep_manager *manager, uint64_t now, rcep_cid cid);

// Refuses a request or a reply, with up to 148 bytes of private data, or withdraws our own.
int rcep_reject(struct rcep_manager *manager,
                uint64_t now,
                rcep_cid cid,
                const void *pdata,
                size_t pdata_len);

// The same, with another `reason` than 28, such as 1 when no QP is free.
int rcep_reject_with(struct rcep_manager *manager,
                     uint64_t now,
                     rcep_cid cid,
                     uint16_t reason,
                     const void *pdata,
                     size_t pdata_len);

// Sends a DREQ, or answers the peer's. `RCEP_EVENT_ENDED` follows, unless it has come.
int rcep_disconnect(struct rcep_manager *manager, uint64_t now, rcep_cid cid);

// Keeps a pointer of yours with a cid, for `rcep_get_user`. The library never follows it.
int rcep_set_user(struct rcep_manager *manager, rcep_cid cid, void *user);

// Gives up a cid, in any state, and rejects or disconnects whatever is under way. Every cid needs
// this once, and it never fails for lack of room.
int rcep_destroy(struct rcep_manager *manager, uint64_t now, rcep_cid cid);

// Linux only. Shares an endpoint's UDP port with a data path. From now on, `rcep_process` keeps up to
// `max_waiting` packets that are for other QPs than the CM's, and drops any more.
int rcep_share_port(struct rcep_manager *manager, uint32_t max_waiting);

// Linux only. Gives the next data packet and its length, or 0 if there is none. It has its BTH, its other
// headers and its data, but no padding and no ICRC, which was right. `size` is at least `RCEP_MAX_DATA`.
int rcep_poll_data(struct rcep_manager *manager,
                   struct rcep_route *route,
                   size_t route_size,
                   void *packet,
                   size_t size);

// Linux only. Sends a data packet of that form at once, along a route of `rcep_get_route` or
// `rcep_poll_data`. It adds the padding, the pad count and the ICRC. While the socket's buffer is full,
// it gives `RCEP_ERR_NO_ROOM`.
int rcep_send_data(struct rcep_manager *manager,
                   const struct rcep_route *route,
                   const void *packet,
                   size_t len);

// Linux only. Opens an endpoint on a local address, which may be a wildcard and whose port is
// ignored. `via` is one of `RCEP_VIA_`, and a null `config` gives the defaults. `rcep_process` then
// carries its packets and keeps its time, so the `now` of other calls is ignored.
int rcep_open(struct rcep_manager **manager,
              int via,
              struct rcep_address local,
              const struct rcep_config *config);

// Linux only. The same, and records the CM's packets in the pcap file `path`, unless that is null. The
// file is whole after each call, and replaces an older one only if the endpoint opens.
int rcep_open_recording(struct rcep_manager **manager,
                        int via,
                        struct rcep_address local,
                        const struct rcep_config *config,
                        const char *path);

// Sends what the calls have queued, then serves the packets and timers. If there are none, it first
// waits for up to `timeout_ms`, or with -1 for ever. Poll the events after it.
int rcep_process(struct rcep_manager *manager, int timeout_ms);

// For an event loop of your own: the descriptor that is readable when `rcep_process` has work.
int rcep_fd(struct rcep_manager *manager);

// Sends what the calls have queued, and gives the longest that `poll` may wait on `rcep_fd`.
int rcep_timeout_ms(struct rcep_manager *manager);

// Rejects or disconnects all that an endpoint has, waits up to a quarter of a second for the peers, and
// frees it. It gives how many did not answer. It does nothing to null, or to a bare manager.
int rcep_close(struct rcep_manager *manager);

// The text of an error code. It is never null, and never freed.
const char *rcep_strerror(int code);

// Gives 1 and the next event, or 0 if there is none. `size` is `sizeof *event`.
int rcep_poll_event(struct rcep_manager *manager, struct rcep_event *event, size_t size);

// The memory that a bare manager with `config` needs, or 0 if `config` is wrong.
size_t rcep_manager_size(const struct rcep_config *config);

// Makes a bare manager inside `memory`, which is all that it ever uses. There is nothing to free.
// `seed` is 16 bytes, which must be secret and new at each start: comm IDs are drawn from it.
// docs/c.md says how to make one on a board that has no random source.
int rcep_manager_init(struct rcep_manager **manager,
                      const struct rcep_config *config,
                      const uint8_t *seed,
                      void *memory,
                      size_t size);

// As `rcep_listen`, for look-ups. Each brings an `RCEP_EVENT_LOOKUP`.
int rcep_listen_for_lookups(struct rcep_manager *manager, struct rcep_address address, rcep_cid *cid);

// Asks which QP serves the port of `peer`. Of `params` it uses the timeout, and up to 180 bytes of
// private data. `RCEP_EVENT_ENDED` follows.
int rcep_resolve(struct rcep_manager *manager,
                 uint64_t now,
                 struct rcep_address local,
                 struct rcep_address peer,
                 const struct rcep_params *params,
                 rcep_cid *cid);

// Answers a look-up with the QP of `params`, its `qkey`, and up to 136 bytes of private data.
// `RCEP_EVENT_ENDED` follows.
int rcep_answer(struct rcep_manager *manager,
                uint64_t now,
                rcep_cid cid,
                const struct rcep_params *params,
                uint32_t qkey);

// Refuses a look-up, with up to 136 bytes of private data. `RCEP_EVENT_ENDED` follows.
int rcep_refuse_lookup(struct rcep_manager *manager,
                       uint64_t now,
                       rcep_cid cid,
                       const void *pdata,
                       size_t pdata_len);

// Gives the QP and its key, for a look-up of ours that has ended with `RCEP_OUTCOME_RESOLVED`.
int rcep_get_answer(struct rcep_manager *manager, rcep_cid cid, uint32_t *qpn, uint32_t *qkey);

// Takes an IPv4 or IPv6 packet that is addressed to us, from its IP header on, and checks its ICRC.
// One that is not for the CM gives `RCEP_ERR_NOT_CM`.
int rcep_handle_packet(struct rcep_manager *manager, uint64_t now, const void *packet, size_t len);

// Takes a MAD whose packet you have already checked.
int rcep_handle_mad(struct rcep_manager *manager,
                    uint64_t now,
                    const struct rcep_route *route,
                    const void *mad,
                    size_t len);

// Gives the next RoCEv2 packet to send, from its IP header to its ICRC, and its length, or 0 if there
// is none. `size` is at least `RCEP_MAX_PACKET`. Take them all soon. A call's own packet is never
// lost, but while any are left waiting, repeats and new requests may be dropped.
int rcep_poll_packet(struct rcep_manager *manager, void *packet, size_t size);

// The same, as a MAD and its route. It gives `RCEP_MAD_LEN`, or 0.
int rcep_poll_mad(struct rcep_manager *manager,
                  struct rcep_route *route,
                  size_t route_size,
                  void *mad,
                  size_t size);

// Completes a whole IP packet of your data path, which ends with four bytes of room for its ICRC. It
// writes that and the checksums. Any packet that is not RoCEv2 is left alone, and gives `RCEP_ERR_NOT_CM`.
int rcep_seal_data(void *packet, size_t len);

// Checks the ICRC of a whole IP packet for any QP, and gives where in it the BTH begins. It fails with
// `RCEP_ERR_BAD_ICRC`, or for a packet that is not RoCEv2 with `RCEP_ERR_NOT_CM`.
int rcep_check_data(const void *packet, size_t len);

// Serves some of the timers that are due. Give it the packets that came before `now` first.
int rcep_handle_timeout(struct rcep_manager *manager, uint64_t now);

// When to call `rcep_handle_timeout`, or UINT64_MAX if no timer runs.
uint64_t rcep_next_deadline(struct rcep_manager *manager);

// Copies the private data of the peer's newest REQ, REP, REJ or DREQ, and gives its length, or 0 if
// there is none. It ends in zeros, since the wire does not say how much the peer filled.
// `RCEP_MAX_PDATA` bytes are always enough.
int rcep_get_pdata(struct rcep_manager *manager, rcep_cid cid, void *pdata, size_t size);

// Gives the addresses of a connection's messages. `size` is `sizeof *route`.
int rcep_get_route(struct rcep_manager *manager, rcep_cid cid, struct rcep_route *route, size_t size);

// Gives our address and the peer's, with their ports. A listener gives its own twice.
int rcep_get_addresses(struct rcep_manager *manager,
                       rcep_cid cid,
                       struct rcep_address *local,
                       struct rcep_address *peer);

// Gives the QP's attributes, from the request or the reply on. `size` is `sizeof *attrs`.
int rcep_get_qp_attrs(struct rcep_manager *manager, rcep_cid cid, struct rcep_qp_attrs *attrs, size_t size);

// Gives what `rcep_set_user` has kept with a cid. It is null if nothing was, or if the cid is wrong.
void *rcep_get_user(struct rcep_manager *manager, rcep_cid cid);

// Gives 1, and the name and the value of a counter, or 0 if `index` is past the last. Count up from 0,
// and go by the names, which docs/counters.md explains. `size` is at least `RCEP_MAX_COUNTER_NAME`.
int rcep_get_counter(struct rcep_manager *manager, size_t index, char *name, size_t size, uint64_t *value);

// The `RCEP_VERSION` of the library that is in use.
uint32_t rcep_version(void);

// Writes the cause and the remedy of the manager's last failure into `text`, and gives `text`. With a
// null manager, on Linux, that is this thread's last failure to make one, or its last `RCEP_ERR_IO`.
const char *rcep_last_error(const struct rcep_manager *manager, char *text, size_t size);

// The address a.b.c.d:port.
struct rcep_address rcep_ipv4(uint8_t a, uint8_t b, uint8_t c, uint8_t d, uint16_t port);

// Fills `config` with the defaults. `size` is `sizeof *config`.
int rcep_config_init(struct rcep_config *config, size_t size);

// Fills `params` with the defaults, for the QP `qpn`. `size` is `sizeof *params`.
int rcep_params_init(struct rcep_params *params, size_t size, uint32_t qpn);

// Takes the payload of a UDP datagram, and checks its ICRC. The two addresses have the datagram's
// UDP ports. One that is not for the CM gives `RCEP_ERR_NOT_CM`.
int rcep_handle_udp(struct rcep_manager *manager,
                    uint64_t now,
                    struct rcep_address source,
                    struct rcep_address destination,
                    const void *payload,
                    size_t len);

// Gives the next UDP payload to send and `RCEP_UDP_LEN`, or 0 if there is none. Send it between the
// GIDs of `route`, in its traffic class, with `RCEP_UDP_PORT` at both ends.
//
// The ICRC also covers two fields of an IPv4 header, and is right for the identification 0 and
// "don't fragment". Most stacks choose others, so pass what yours sends through `rcep_seal`.
int rcep_poll_udp(struct rcep_manager *manager,
                  struct rcep_route *route,
                  size_t route_size,
                  void *payload,
                  size_t size);

// Mends an IP packet that your stack has built round a payload of `rcep_poll_udp`, so that its header,
// its checksums and its ICRC agree. Any other packet is left alone, and gives `RCEP_ERR_NOT_CM`.
int rcep_seal(void *packet, size_t len);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* RDMA_CEP_H */
