// The least that accepts a connection: it answers a REQ with a REP, and a DREQ with a DREP.
// A MAD is one 2048-bit word, with its byte 0 at the top.
`timescale 1ns / 1ns
`define BYTES(first, count) 2047 - 8 * (first) -: 8 * (count)

module responder (
    input clock,
    input in_valid,
    input [2047:0] in_mad,
    output reg out_valid = 0,
    output reg [2047:0] out_mad,
    output reg connected = 0,
    output reg [23:0] peer_qpn
);
  localparam [15:0] REQ = 'h10, REP = 'h13, RTU = 'h14, DREQ = 'h15, DREP = 'h16;
  localparam [31:0] COMM_ID = 'hc0ffee;
  wire [15:0] kind = in_mad[`BYTES(16, 2)];

  always @(posedge clock) begin
    out_valid <= in_valid && (kind == REQ || kind == DREQ);
    out_mad <= 0;
    out_mad[`BYTES(0, 16)] <= in_mad[`BYTES(0, 16)];  // The class, the method and the TID.
    out_mad[`BYTES(16, 2)] <= kind == REQ ? REP : DREP;
    out_mad[`BYTES(24, 8)] <= {COMM_ID, in_mad[`BYTES(24, 4)]};
    if (in_valid && kind == REQ) begin
      peer_qpn <= in_mad[`BYTES(56, 3)];
      out_mad[`BYTES(36, 3)] <= 'h22;  // Our QPN.
      out_mad[`BYTES(44, 3)] <= 'h1000;  // The PSN that we expect.
      out_mad[`BYTES(60, 7)] <= "verilog";  // Private data.
    end
    if (in_valid && (kind == RTU || kind == DREQ)) connected <= kind == RTU;
  end
endmodule
