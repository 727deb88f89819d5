-- Wireshark dissector for pubsub-udp. `pubsub-udp dissector --install` installs it.
-- Generated from pubsub_udp/wire/ and pubsub_udp/wireshark/engine.lua. Edit those, not this file.

local DEFAULT_PORT = 50003
local MAX_DATAGRAM = 1400
local WINDOWED = 128
local COMPACT = 64
local KIND_MASK = 63
local CLASSIC_HEAD_SIZE = 6
local FLAGS = {
    FROM_LISTENER = 1,
    FRAGMENT = 2,
    RETRANSMISSION = 4,
    SEQUENCED = 8,
    SEALED = 16,
    TAGGED = 32,
    STAMPED = 64,
    ACK_LATER = 32,
    REDUNDANT = 64,
    ABRIDGED = 128,
}
local KINDS = {
    [0] = "ACK",
    [1] = "NAK",
    [2] = "RTS",
    [3] = "CTS",
    [4] = "CREATION",
    [5] = "PUBLICATION",
    [6] = "SUBSCRIPTION",
    [7] = "UNSUBSCRIPTION",
    [8] = "MESSAGE",
    [9] = "GAP",
    [10] = "HEARTBEAT",
    [11] = "COMMAND",
    [12] = "CLOSE",
    [13] = "CREDIT",
    [14] = "END",
    [15] = "RESET",
    [16] = "CHALLENGE",
    [17] = "RESPONSE",
    [18] = "ADVERTISEMENT",
    [19] = "SERVICE",
    [20] = "WILL",
    [21] = "LINKS",
    [22] = "PHASE",
    [23] = "SETTLED",
    [24] = "LINE",
    [25] = "REGISTRATION",
    [26] = "SUPPLY",
    [27] = "CLAIM",
    [28] = "ROUTE",
    [29] = "OFFER",
    [30] = "TOPIC",
    [31] = "RECEIPT",
    [32] = "CALL",
    [33] = "QUERY",
    [34] = "ANSWER",
    [35] = "CONSUMED",
    [36] = "REDIRECT",
    [37] = "STANDING",
    [38] = "BALLOT",
    [39] = "HOLDINGS",
    [40] = "FETCH",
    [41] = "COPY",
    [42] = "AMENDMENT",
    [43] = "STATE",
    [44] = "PROBE",
    [45] = "HELD",
    [46] = "INCARNATION",
    [47] = "CAPACITY",
    [48] = "REPAIR",
    [49] = "IDLE_PROBE",
    [50] = "JOIN",
    [51] = "SETTLEMENT",
    [52] = "IDENTITY",
    [53] = "BACKLOG_QUERY",
    [54] = "BACKLOG_INTEREST",
    [55] = "GIVE_UP",
}
local REFUSE = 2
local REFUSALS = { [2] = "NO_SUCH_TOPIC", [3] = "NOT_SUBSCRIBED", [4] = "INVALID", [5] = "UNSUPPORTED", [6] = "LIMIT", [7] = "REPLACED", [8] = "SHUTTING_DOWN", [9] = "PROTOCOL_VIOLATION", [10] = "NO_SUCH_CLIENT", [11] = "NO_SERVER", [13] = "EVICTED", [14] = "OTHER_ROUTING", [15] = "NAME_IN_USE", [16] = "UNAVAILABLE", [17] = "KEY_NEEDED", [18] = "WRONG_KEY", [19] = "KEY_UNEXPECTED", [20] = "DENIED" }
local UNNUMBERED = { [2] = true, [3] = true, [15] = true, [16] = true, [17] = true }
local CLASSIC_HEAD = {
    { is = "Number", name = "type", type = "uint8", size = 1 },
    { is = "Number", name = "sequence", type = "uint8", size = 1 },
    { is = "Number", name = "topic", type = "uint32", size = 4 },
}
local HEAD = {
    { is = "Number", name = "type", type = "uint8", size = 1 },
    { is = "Number", name = "sequence", type = "uint8", size = 1 },
    { is = "Number", name = "topic", type = "uint32", size = 4 },
    { is = "Number", name = "connection", type = "uint64", size = 8, hex = true },
    { is = "Number", name = "number", type = "uint64", size = 8 },
    { is = "Number", name = "sequence_high", type = "uint32", size = 4 },
    { is = "Number", name = "flags", type = "uint8", size = 1, bits = { FROM_LISTENER = 1, FRAGMENT = 2, RETRANSMISSION = 4, SEQUENCED = 8, SEALED = 16, TAGGED = 32, STAMPED = 64 } },
    { is = "Number", name = "length", type = "uint16", size = 2 },
    { is = "Conditional", name = "age_us", condition = function(values) return bit.band(values["flags"], 8) end, item = { is = "Number", name = "age_us", type = "uint64", size = 8 } },
    { is = "Conditional", name = "offset", condition = function(values) return bit.band(values["flags"], 2) end, item = { is = "Number", name = "offset", type = "uint32", size = 4 } },
    { is = "Conditional", name = "total", condition = function(values) return bit.band(values["flags"], 2) end, item = { is = "Number", name = "total", type = "uint32", size = 4 } },
    { is = "Conditional", name = "stamp", condition = function(values) return (bit.band(values["flags"], 66) == 66 and 1 or 0) end, item = { is = "Number", name = "stamp", type = "uint32", size = 4 } },
}
local FIRST_HEAD = {
    { is = "Converted", name = "type", shown = function(values) return bit.bor(bit.band(values["type"], 63), 128) end, item = { is = "Number", name = "type", type = "uint8", size = 1 } },
    { is = "Number", name = "sequence", type = "uint8", size = 1 },
    { is = "Number", name = "topic", type = "uint32", size = 4 },
    { is = "Number", name = "flags", type = "uint8", size = 1, bits = { FROM_LISTENER = 1, FRAGMENT = 2, RETRANSMISSION = 4, SEQUENCED = 8, SEALED = 16, ACK_LATER = 32, REDUNDANT = 64, ABRIDGED = 128 } },
    { is = "Number", name = "connection", type = "uint64", size = 5, hex = true },
    { is = "Number", name = "stamp", type = "uint32", size = 3 },
    { is = "Varint", name = "number" },
    { is = "Conditional", name = "tag", condition = function(values) return bit.band(values["flags"], 16) end, item = { is = "Octets", name = "tag", size = function(values) return 16 end } },
    { is = "Varint", name = "length" },
    { is = "Conditional", name = "sequence_high", condition = function(values) return bit.band(values["flags"], 8) end, item = { is = "Varint", name = "sequence_high" }, otherwise = { is = "Implied", name = "sequence_high", value = function(values) return 0 end } },
    { is = "Conditional", name = "age_us", condition = function(values) return bit.band(values["flags"], 8) end, item = { is = "Converted", name = "age_us", shown = function(values) return (values["age_us"] * 10) end, item = { is = "Varint", name = "age_us" } } },
    { is = "Conditional", name = "distance", condition = function(values) return bit.band(values["flags"], 64) end, item = { is = "Varint", name = "distance" } },
    { is = "Conditional", name = "offset", condition = function(values) return bit.band(values["flags"], 2) end, item = { is = "Varint", name = "offset" } },
    { is = "Conditional", name = "total", condition = function(values) return bit.band(values["flags"], 2) end, item = { is = "Varint", name = "total" } },
}
local LATER_HEAD = {
    { is = "Converted", name = "type", shown = function(values) return bit.bor(bit.band(values["type"], 63), 128) end, item = { is = "Number", name = "type", type = "uint8", size = 1 } },
    { is = "Number", name = "sequence", type = "uint8", size = 1 },
    { is = "Converted", name = "flags", shown = function(values) return bit.bor(values["flags"], bit.band(values["_"]["flags"], 17)) end, item = { is = "Number", name = "flags", type = "uint8", size = 1, bits = { FROM_LISTENER = 1, FRAGMENT = 2, RETRANSMISSION = 4, SEQUENCED = 8, SEALED = 16, ACK_LATER = 32, REDUNDANT = 64, ABRIDGED = 128 } } },
    { is = "Varint", name = "topic" },
    { is = "Implied", name = "connection", value = function(values) return values["_"]["connection"] end },
    { is = "Implied", name = "stamp", value = function(values) return values["_"]["stamp"] end },
    { is = "Implied", name = "number", value = function(values) return values["_"]["number"] end },
    { is = "Varint", name = "length" },
    { is = "Conditional", name = "sequence_high", condition = function(values) return bit.band(values["flags"], 8) end, item = { is = "Varint", name = "sequence_high" }, otherwise = { is = "Implied", name = "sequence_high", value = function(values) return 0 end } },
    { is = "Conditional", name = "age_us", condition = function(values) return bit.band(values["flags"], 8) end, item = { is = "Converted", name = "age_us", shown = function(values) return (values["age_us"] * 10) end, item = { is = "Varint", name = "age_us" } } },
    { is = "Conditional", name = "distance", condition = function(values) return bit.band(values["flags"], 64) end, item = { is = "Varint", name = "distance" } },
    { is = "Conditional", name = "offset", condition = function(values) return bit.band(values["flags"], 2) end, item = { is = "Varint", name = "offset" } },
    { is = "Conditional", name = "total", condition = function(values) return bit.band(values["flags"], 2) end, item = { is = "Varint", name = "total" } },
}
local COMPACT_ACK = { is = "Group", name = "ack", members = {
    { is = "Varint", name = "largest" },
    { is = "Converted", name = "received", shown = function(values) return (values["largest"] - values["received"]) end, item = { is = "Varint", name = "received" } },
    { is = "Varint", name = "duplicated" },
    { is = "Converted", name = "held_us", shown = function(values) return (values["held_us"] * 10) end, item = { is = "Varint", name = "held_us" } },
    { is = "Implied", name = "range_count", value = function(values) return math.floor((values["_"]["sequence"] + 1) / 2) end },
    { is = "Ranges", name = "ranges", count = function(values) return values["_"]["sequence"] end, item = { is = "Group", name = "ranges", members = {
        { is = "Varint", name = "arrived" },
        { is = "Varint", name = "missing" },
    } } },
    { is = "Confirmations", name = "confirmations", item = { is = "Group", name = "confirmations", members = {
        { is = "Varint", name = "topic" },
        { is = "Varint", name = "confirmed" },
    } } },
} }
local ABRIDGED_HEAD = { is = "Group", name = "publication", members = {
    { is = "Number", name = "options", type = "uint8", size = 1 },
    { is = "Conditional", name = "binding", condition = function(values) return bit.band(values["options"], 32) end, item = { is = "Varint", name = "binding" }, otherwise = { is = "Implied", name = "binding", value = function(values) return 0 end } },
    { is = "Conditional", name = "stream", condition = function(values) return bit.band(values["options"], 16) end, item = { is = "Number", name = "stream", type = "uint64", size = 8, hex = true } },
    { is = "Varint", name = "first" },
    { is = "Implied", name = "count", value = function(values) return 1 end },
    { is = "Conditional", name = "previous", condition = function(values) return bit.band(values["options"], 64) end, item = { is = "Varint", name = "previous" }, otherwise = { is = "Implied", name = "previous", value = function(values) return (values["first"] - 1) end } },
} }
local ABRIDGED_BATCH = { is = "Group", name = "publication", members = {
    { is = "Number", name = "options", type = "uint8", size = 1 },
    { is = "Conditional", name = "binding", condition = function(values) return bit.band(values["options"], 32) end, item = { is = "Varint", name = "binding" }, otherwise = { is = "Implied", name = "binding", value = function(values) return 0 end } },
    { is = "Conditional", name = "stream", condition = function(values) return bit.band(values["options"], 16) end, item = { is = "Number", name = "stream", type = "uint64", size = 8, hex = true } },
    { is = "Varint", name = "first" },
    { is = "Implied", name = "count", value = function(values) return 1 end },
    { is = "Conditional", name = "previous", condition = function(values) return bit.band(values["options"], 64) end, item = { is = "Varint", name = "previous" }, otherwise = { is = "Implied", name = "previous", value = function(values) return (values["first"] - 1) end } },
    { is = "Conditional", name = "publisher", condition = function(values) return bit.band(values["options"], 16) end, item = { is = "Octets", name = "publisher", text = true, prefix = 1 } },
    { is = "Conditional", name = "delivery_flags", condition = function(values) return bit.band(values["options"], 1) end, item = { is = "Number", name = "delivery_flags", type = "uint8", size = 1 } },
    { is = "Conditional", name = "attribute_sizes", condition = function(values) return bit.band(values["options"], 2) end, item = { is = "Repeated", name = "attribute_sizes", count = function(values) return 1 end, item = { is = "Varint", name = "attribute_sizes" } } },
    { is = "Conditional", name = "payload_sizes", condition = function(values) return bit.band(values["options"], 128) end, item = { is = "Repeated", name = "payload_sizes", count = function(values) return 1 end, item = { is = "Varint", name = "payload_sizes" } }, otherwise = { is = "ImpliedSizes", name = "payload_sizes", less = "attribute_sizes" } },
    { is = "Pieces", name = "attributes", text = true, sizes = "attribute_sizes" },
    { is = "Pieces", name = "payloads", sizes = "payload_sizes" },
    { is = "Conditional", name = "ttl_us", condition = function(values) return bit.band(values["options"], 4) end, item = { is = "Number", name = "ttl_us", type = "uint64", size = 8 } },
    { is = "Conditional", name = "recipient", condition = function(values) return bit.band(values["options"], 8) end, item = { is = "Octets", name = "recipient", text = true, prefix = 1 } },
} }
local REPAIR_HEAD = { is = "Group", name = "repair", members = {
    { is = "Varint", name = "covered" },
} }
local REPAIR_WINDOW = 32
local HAS_DELAYS = 1
local TAG_SIZE = 16
local READABLE = { [0] = 1400, [1] = 1400, [5] = 28, [9] = 33 }
local READABLE_IF_COMPACT = { [0] = 1400, [1] = 1400, [5] = 28, [9] = 33, [13] = 1400 }
local ENVELOPED = { [5] = true, [9] = true }
local ENVELOPE = { is = "Group", name = "envelope", members = {
    { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
    { is = "Number", name = "origin", type = "uint64", size = 8, hex = true },
    { is = "Number", name = "stage", type = "uint8", size = 1 },
    { is = "Number", name = "nice", type = "int8", size = 1 },
    { is = "Number", name = "marks_length", type = "uint16", size = 2 },
} }
local BODIES = {
    [0] = { is = "Group", name = "ack", members = {
        { is = "Number", name = "largest", type = "uint64", size = 8 },
        { is = "Number", name = "received", type = "uint64", size = 8 },
        { is = "Number", name = "duplicated", type = "uint32", size = 4 },
        { is = "Number", name = "held_us", type = "uint32", size = 4 },
        { is = "Number", name = "range_count", type = "uint8", size = 1 },
        { is = "Repeated", name = "ranges", count = function(values) return values["range_count"] end, item = { is = "Group", name = "ranges", members = {
            { is = "Number", name = "arrived", type = "uint32", size = 4 },
            { is = "Number", name = "missing", type = "uint32", size = 4 },
        } } },
    } },
    [1] = { is = "Group", name = "ack", members = {
        { is = "Number", name = "largest", type = "uint64", size = 8 },
        { is = "Number", name = "received", type = "uint64", size = 8 },
        { is = "Number", name = "duplicated", type = "uint32", size = 4 },
        { is = "Number", name = "held_us", type = "uint32", size = 4 },
        { is = "Number", name = "range_count", type = "uint8", size = 1 },
        { is = "Repeated", name = "ranges", count = function(values) return values["range_count"] end, item = { is = "Group", name = "ranges", members = {
            { is = "Number", name = "arrived", type = "uint32", size = 4 },
            { is = "Number", name = "missing", type = "uint32", size = 4 },
        } } },
    } },
    [2] = { is = "Group", name = "rts", members = {
        { is = "Number", name = "version", type = "uint8", size = 1 },
        { is = "Number", name = "returning", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "instance", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "keepalive_ms", type = "uint32", size = 4 },
        { is = "Number", name = "credit", type = "uint32", size = 4 },
        { is = "Number", name = "window", type = "uint32", size = 4 },
        { is = "Number", name = "datagram_limit", type = "uint16", size = 2 },
        { is = "Number", name = "rtt_us", type = "uint32", size = 4 },
        { is = "Number", name = "key_id", type = "uint32", size = 4 },
        { is = "Octets", name = "cookie", size = function(values) return 24 end },
        { is = "Octets", name = "name", text = true, prefix = 1 },
        { is = "Number", name = "nice", type = "int8", size = 1 },
        { is = "Number", name = "routing", type = "uint8", size = 1, names = { [0] = "NONE", [1] = "ADVERTISE", [2] = "FLOOD", [3] = "RENDEZVOUS", [4] = "RING" } },
        { is = "Octets", name = "noise", prefix = 2 },
        { is = "Number", name = "capabilities", type = "uint32", size = 4, bits = { COMPACT = 1, REPAIR = 2, IDLE_PROBE = 4, GROUPS = 8, SINCE = 16, BACKLOGS = 32, RETAINED = 64, LEAN_LINKS = 128 } },
        { is = "Number", name = "repair", type = "uint8", size = 1, names = { [0] = "UNSPECIFIED", [1] = "AUTO", [2] = "OFF", [3] = "MAX" } },
        { is = "Number", name = "metered", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
    } },
    [3] = { is = "Group", name = "cts", members = {
        { is = "Number", name = "version", type = "uint8", size = 1 },
        { is = "Number", name = "verdict", type = "uint8", size = 1, names = { [0] = "RETRY", [1] = "ACCEPT", [2] = "REFUSE" } },
        { is = "Number", name = "code", type = "uint8", size = 1, names = { [0] = "OK", [1] = "ALREADY_EXISTS", [2] = "NO_SUCH_TOPIC", [3] = "NOT_SUBSCRIBED", [4] = "INVALID", [5] = "UNSUPPORTED", [6] = "LIMIT", [7] = "REPLACED", [8] = "SHUTTING_DOWN", [9] = "PROTOCOL_VIOLATION", [10] = "NO_SUCH_CLIENT", [11] = "NO_SERVER", [12] = "FAILED", [13] = "EVICTED", [14] = "OTHER_ROUTING", [15] = "NAME_IN_USE", [16] = "UNAVAILABLE", [17] = "KEY_NEEDED", [18] = "WRONG_KEY", [19] = "KEY_UNEXPECTED", [20] = "DENIED" } },
        { is = "Number", name = "incarnation", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "session", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "keepalive_ms", type = "uint32", size = 4 },
        { is = "Number", name = "credit", type = "uint32", size = 4 },
        { is = "Number", name = "window", type = "uint32", size = 4 },
        { is = "Octets", name = "cookie", size = function(values) return 24 end },
        { is = "Octets", name = "name", text = true, prefix = 1 },
        { is = "Number", name = "routing", type = "uint8", size = 1, names = { [0] = "NONE", [1] = "ADVERTISE", [2] = "FLOOD", [3] = "RENDEZVOUS", [4] = "RING" } },
        { is = "Number", name = "tells_gaps", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Octets", name = "noise", prefix = 2 },
        { is = "Number", name = "capabilities", type = "uint32", size = 4, bits = { COMPACT = 1, REPAIR = 2, IDLE_PROBE = 4, GROUPS = 8, SINCE = 16, BACKLOGS = 32, RETAINED = 64, LEAN_LINKS = 128 } },
        { is = "Number", name = "repair", type = "uint8", size = 1, names = { [0] = "UNSPECIFIED", [1] = "AUTO", [2] = "OFF", [3] = "MAX" } },
        { is = "Number", name = "metered", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "datagram_limit", type = "uint16", size = 2 },
        { is = "Number", name = "grace_s", type = "uint32", size = 4 },
    } },
    [4] = { is = "Group", name = "creation", members = {
        { is = "Number", name = "request", type = "uint64", size = 8 },
        { is = "Number", name = "subscription", type = "uint32", size = 4 },
        { is = "Octets", name = "name", text = true, prefix = 1 },
        { is = "Number", name = "history", type = "uint32", size = 4 },
        { is = "Number", name = "spooled", type = "uint8", size = 1 },
    } },
    [5] = { is = "Group", name = "publication", members = {
        { is = "Number", name = "stream", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "first", type = "uint64", size = 8 },
        { is = "Number", name = "count", type = "uint16", size = 2 },
        { is = "Number", name = "previous", type = "uint64", size = 8 },
        { is = "Number", name = "options", type = "uint8", size = 1 },
        { is = "Number", name = "publisher_length", type = "uint8", size = 1 },
        { is = "Octets", name = "publisher", text = true, size = function(values) return values["publisher_length"] end },
        { is = "Conditional", name = "delays_us", condition = function(values) return bit.band(values["options"], 1) end, item = { is = "Repeated", name = "delays_us", count = function(values) return values["count"] end, item = { is = "Number", name = "delays_us", type = "uint32", size = 4 } } },
        { is = "Conditional", name = "attribute_sizes", condition = function(values) return bit.band(values["options"], 2) end, item = { is = "Repeated", name = "attribute_sizes", count = function(values) return values["count"] end, item = { is = "Number", name = "attribute_sizes", type = "uint32", size = 4 } } },
        { is = "Repeated", name = "payload_sizes", count = function(values) return values["count"] end, item = { is = "Number", name = "payload_sizes", type = "uint32", size = 4 } },
        { is = "Pieces", name = "attributes", text = true, sizes = "attribute_sizes" },
        { is = "Pieces", name = "payloads", sizes = "payload_sizes" },
        { is = "Conditional", name = "ttl_us", condition = function(values) return bit.band(values["options"], 4) end, item = { is = "Number", name = "ttl_us", type = "uint64", size = 8 } },
        { is = "Conditional", name = "recipient", condition = function(values) return bit.band(values["options"], 8) end, item = { is = "Octets", name = "recipient", text = true, prefix = 1 } },
        { is = "Conditional", name = "dropped", condition = function(values) return bit.band(values["options"], 32) end, item = { is = "Number", name = "dropped", type = "uint64", size = 8 } },
        { is = "Conditional", name = "delivery_flags", condition = function(values) return bit.band(values["options"], 64) end, item = { is = "Number", name = "delivery_flags", type = "uint8", size = 1 } },
    } },
    [6] = { is = "Group", name = "subscription", members = {
        { is = "Number", name = "request", type = "uint64", size = 8 },
        { is = "Number", name = "subscription", type = "uint32", size = 4 },
        { is = "Number", name = "overflow", type = "uint8", size = 1, names = { [0] = "WAIT", [1] = "DROP" } },
        { is = "Number", name = "standing_us", type = "uint64", size = 8 },
        { is = "Repeated", name = "patterns", item = { is = "Octets", name = "patterns", text = true, prefix = 1 }, prefix = 2 },
        { is = "Repeated", name = "cursors", item = { is = "Group", name = "cursors", members = {
            { is = "Number", name = "stream", type = "uint64", size = 8, hex = true },
            { is = "Number", name = "reached", type = "uint64", size = 8 },
        } }, prefix = 2 },
        { is = "Number", name = "history", type = "uint32", size = 4 },
        { is = "Octets", name = "where", text = true, prefix = 2 },
        { is = "Octets", name = "durable", text = true, prefix = 1 },
        { is = "Number", name = "expiry_s", type = "uint32", size = 4 },
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "since_us", type = "uint64", size = 8, skippable = true },
        { is = "Number", name = "retained", type = "uint8", size = 1, names = { [1] = "IF_NEW", [2] = "ALWAYS" } },
    } },
    [7] = { is = "Group", name = "unsubscription", members = {
        { is = "Number", name = "request", type = "uint64", size = 8 },
        { is = "Number", name = "subscription", type = "uint32", size = 4 },
    } },
    [8] = { is = "Group", name = "message", members = {
        { is = "Number", name = "request", type = "uint64", size = 8 },
        { is = "Number", name = "code", type = "uint8", size = 1, names = { [0] = "OK", [1] = "ALREADY_EXISTS", [2] = "NO_SUCH_TOPIC", [3] = "NOT_SUBSCRIBED", [4] = "INVALID", [5] = "UNSUPPORTED", [6] = "LIMIT", [7] = "REPLACED", [8] = "SHUTTING_DOWN", [9] = "PROTOCOL_VIOLATION", [10] = "NO_SUCH_CLIENT", [11] = "NO_SERVER", [12] = "FAILED", [13] = "EVICTED", [14] = "OTHER_ROUTING", [15] = "NAME_IN_USE", [16] = "UNAVAILABLE", [17] = "KEY_NEEDED", [18] = "WRONG_KEY", [19] = "KEY_UNEXPECTED", [20] = "DENIED" } },
        { is = "Number", name = "text_length", type = "uint32", size = 4 },
        { is = "Octets", name = "text", text = true, size = function(values) return values["text_length"] end },
    } },
    [9] = { is = "Group", name = "gap", members = {
        { is = "Number", name = "stream", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "first", type = "uint64", size = 8 },
        { is = "Number", name = "last", type = "uint64", size = 8 },
        { is = "Number", name = "missed", type = "uint64", size = 8 },
        { is = "Number", name = "reason", type = "uint8", size = 1, names = { [1] = "OVERFLOW", [2] = "TOPIC_DROPPED", [3] = "EXPIRED", [4] = "CUT_OFF", [5] = "RETENTION", [6] = "COPIES_LOST", [7] = "SUBSCRIPTION_EXPIRED", [8] = "STORE_DAMAGED", [9] = "SPOOL" } },
        { is = "Octets", name = "publisher", text = true, prefix = 1 },
        { is = "Number", name = "previous", type = "uint64", size = 8 },
        { is = "Number", name = "log", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "offset", type = "uint64", size = 8 },
    } },
    [11] = { is = "Group", name = "command", members = {
        { is = "Number", name = "request", type = "uint64", size = 8 },
        { is = "Octets", name = "name", text = true, prefix = 1 },
        { is = "Octets", name = "argument", prefix = 4 },
        { is = "Number", name = "ttl_us", type = "uint64", size = 8 },
    } },
    [12] = { is = "Group", name = "close", members = {
        { is = "Number", name = "code", type = "uint8", size = 1, names = { [0] = "OK", [1] = "ALREADY_EXISTS", [2] = "NO_SUCH_TOPIC", [3] = "NOT_SUBSCRIBED", [4] = "INVALID", [5] = "UNSUPPORTED", [6] = "LIMIT", [7] = "REPLACED", [8] = "SHUTTING_DOWN", [9] = "PROTOCOL_VIOLATION", [10] = "NO_SUCH_CLIENT", [11] = "NO_SERVER", [12] = "FAILED", [13] = "EVICTED", [14] = "OTHER_ROUTING", [15] = "NAME_IN_USE", [16] = "UNAVAILABLE", [17] = "KEY_NEEDED", [18] = "WRONG_KEY", [19] = "KEY_UNEXPECTED", [20] = "DENIED" } },
        { is = "Octets", name = "text", text = true, prefix = 1 },
    } },
    [13] = { is = "Group", name = "credit", members = {
        { is = "Number", name = "limit", type = "uint64", size = 8 },
    } },
    [18] = { is = "Group", name = "advertisement", members = {
        { is = "Number", name = "request", type = "uint64", size = 8 },
        { is = "Number", name = "has_strength", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "strength", type = "int64", size = 8 },
        { is = "Octets", name = "topic", text = true, prefix = 1 },
        { is = "Repeated", name = "filters", item = { is = "Octets", name = "filters", text = true, prefix = 2 }, prefix = 1 },
    } },
    [19] = { is = "Group", name = "service", members = {
        { is = "Number", name = "request", type = "uint64", size = 8 },
        { is = "Number", name = "offered", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Octets", name = "name", text = true, prefix = 1 },
    } },
    [20] = { is = "Group", name = "will", members = {
        { is = "Number", name = "request", type = "uint64", size = 8 },
        { is = "Octets", name = "topic", text = true, prefix = 1 },
        { is = "Octets", name = "payload", prefix = 4 },
    } },
    [21] = { is = "Group", name = "links", members = {
        { is = "Number", name = "broker", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "version", type = "uint64", size = 8 },
        { is = "Number", name = "leaving", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Octets", name = "name", text = true, prefix = 1 },
        { is = "Octets", name = "rendezvous", text = true, prefix = 1 },
        { is = "Repeated", name = "links", item = { is = "Number", name = "links", type = "uint64", size = 8, hex = true }, prefix = 2 },
        { is = "Repeated", name = "dead", item = { is = "Number", name = "dead", type = "uint64", size = 8 }, prefix = 1 },
    } },
    [22] = { is = "Group", name = "phase", members = {
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "phase", type = "uint8", size = 1 },
    } },
    [23] = { is = "Group", name = "settled", members = {
        { is = "Number", name = "updates", type = "uint64", size = 8 },
    } },
    [24] = { is = "Group", name = "line", members = {
        { is = "Number", name = "present", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Octets", name = "pattern", text = true, prefix = 1 },
        { is = "Octets", name = "where", text = true, prefix = 2 },
        { is = "Octets", name = "client", text = true, prefix = 1 },
    } },
    [25] = { is = "Group", name = "registration", members = {
        { is = "Number", name = "present", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Octets", name = "pattern", text = true, prefix = 1 },
        { is = "Octets", name = "where", text = true, prefix = 2 },
        { is = "Octets", name = "client", text = true, prefix = 1 },
        { is = "Number", name = "broker", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
    } },
    [26] = { is = "Group", name = "supply", members = {
        { is = "Number", name = "present", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Octets", name = "topic", text = true, prefix = 1 },
        { is = "Octets", name = "where", text = true, prefix = 2 },
    } },
    [27] = { is = "Group", name = "claim", members = {
        { is = "Number", name = "present", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Octets", name = "topic", text = true, prefix = 1 },
        { is = "Octets", name = "client", text = true, prefix = 1 },
        { is = "Number", name = "strength", type = "int64", size = 8 },
    } },
    [28] = { is = "Group", name = "route", members = {
        { is = "Number", name = "present", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Octets", name = "client", text = true, prefix = 1 },
        { is = "Number", name = "broker", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "instance", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "serial", type = "uint64", size = 8 },
        { is = "Number", name = "nice", type = "int8", size = 1 },
        { is = "Number", name = "away", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Octets", name = "key", text = true, prefix = 1 },
    } },
    [29] = { is = "Group", name = "offer", members = {
        { is = "Number", name = "present", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Octets", name = "command", text = true, prefix = 1 },
        { is = "Octets", name = "client", text = true, prefix = 1 },
    } },
    [30] = { is = "Group", name = "topic_body", members = {
        { is = "Number", name = "present", type = "uint8", size = 1 },
        { is = "Octets", name = "name", text = true, prefix = 1 },
        { is = "Number", name = "version", type = "uint64", size = 8 },
        { is = "Number", name = "history", type = "uint32", size = 4 },
    } },
    [31] = { is = "Group", name = "receipt", members = {
        { is = "Repeated", name = "taken", item = { is = "Group", name = "taken", members = {
            { is = "Number", name = "channel", type = "uint32", size = 4 },
            { is = "Number", name = "records", type = "uint32", size = 4 },
            { is = "Number", name = "code", type = "uint8", size = 1, names = { [0] = "OK", [1] = "ALREADY_EXISTS", [2] = "NO_SUCH_TOPIC", [3] = "NOT_SUBSCRIBED", [4] = "INVALID", [5] = "UNSUPPORTED", [6] = "LIMIT", [7] = "REPLACED", [8] = "SHUTTING_DOWN", [9] = "PROTOCOL_VIOLATION", [10] = "NO_SUCH_CLIENT", [11] = "NO_SERVER", [12] = "FAILED", [13] = "EVICTED", [14] = "OTHER_ROUTING", [15] = "NAME_IN_USE", [16] = "UNAVAILABLE", [17] = "KEY_NEEDED", [18] = "WRONG_KEY", [19] = "KEY_UNEXPECTED", [20] = "DENIED" } },
        } }, prefix = 2 },
    } },
    [32] = { is = "Group", name = "call", members = {
        { is = "Number", name = "request", type = "uint64", size = 8 },
        { is = "Number", name = "hops_left", type = "uint16", size = 2 },
        { is = "Octets", name = "client", text = true, prefix = 1 },
        { is = "Octets", name = "caller", text = true, prefix = 1 },
        { is = "Octets", name = "name", text = true, prefix = 1 },
        { is = "Octets", name = "argument", prefix = 4 },
        { is = "Number", name = "ttl_us", type = "uint64", size = 8 },
    } },
    [33] = { is = "Group", name = "query", members = {
        { is = "Number", name = "query", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "history", type = "uint32", size = 4 },
        { is = "Number", name = "standing_us", type = "uint64", size = 8 },
        { is = "Octets", name = "client", text = true, prefix = 1 },
        { is = "Octets", name = "where", text = true, prefix = 2 },
        { is = "Repeated", name = "patterns", item = { is = "Octets", name = "patterns", text = true, prefix = 1 }, prefix = 2 },
        { is = "Repeated", name = "cursors", item = { is = "Group", name = "cursors", members = {
            { is = "Number", name = "stream", type = "uint64", size = 8, hex = true },
            { is = "Number", name = "reached", type = "uint64", size = 8 },
        } }, prefix = 2 },
        { is = "Number", name = "retained", type = "uint8", size = 1, names = { [1] = "IF_NEW", [2] = "ALWAYS" } },
    } },
    [34] = { is = "Group", name = "answer", members = {
        { is = "Number", name = "query", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "complete", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Octets", name = "topic", text = true, prefix = 1 },
        { is = "Octets", name = "batch", prefix = 4 },
    } },
    [35] = { is = "Group", name = "consumed", members = {
        { is = "Number", name = "request", type = "uint64", size = 8 },
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Octets", name = "durable", text = true, prefix = 1 },
        { is = "Repeated", name = "marks", item = { is = "Group", name = "marks", members = {
            { is = "Octets", name = "topic", text = true, prefix = 1 },
            { is = "Number", name = "log", type = "uint64", size = 8, hex = true },
            { is = "Number", name = "offset", type = "uint64", size = 8 },
        } }, prefix = 2 },
    } },
    [36] = { is = "Group", name = "redirect", members = {
        { is = "Number", name = "ring", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "copies", type = "uint8", size = 1 },
        { is = "Repeated", name = "members", item = { is = "Group", name = "members", members = {
            { is = "Octets", name = "name", text = true, prefix = 1 },
            { is = "Number", name = "broker", type = "uint64", size = 8, hex = true },
            { is = "Octets", name = "host", text = true, prefix = 1 },
            { is = "Number", name = "port", type = "uint16", size = 2 },
            { is = "Number", name = "has_store", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        } }, prefix = 2 },
        { is = "Number", name = "floor", type = "uint64", size = 8 },
        { is = "Repeated", name = "past", item = { is = "Group", name = "past", members = {
            { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
            { is = "Repeated", name = "members", item = { is = "Group", name = "members", members = {
                { is = "Octets", name = "name", text = true, prefix = 1 },
                { is = "Number", name = "broker", type = "uint64", size = 8, hex = true },
                { is = "Octets", name = "host", text = true, prefix = 1 },
                { is = "Number", name = "port", type = "uint16", size = 2 },
                { is = "Number", name = "has_store", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
            } }, prefix = 2 },
        } }, prefix = 2 },
    } },
    [37] = { is = "Group", name = "standing", members = {
        { is = "Group", name = "member", members = {
            { is = "Octets", name = "name", text = true, prefix = 1 },
            { is = "Number", name = "broker", type = "uint64", size = 8, hex = true },
            { is = "Octets", name = "host", text = true, prefix = 1 },
            { is = "Number", name = "port", type = "uint16", size = 2 },
            { is = "Number", name = "has_store", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        } },
        { is = "Number", name = "ring", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "leaving", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "wants_view", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "restored", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "knows_subscriptions", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "complete", type = "uint64", size = 8 },
        { is = "Repeated", name = "unlinked", item = { is = "Number", name = "unlinked", type = "uint64", size = 8 }, prefix = 2 },
        { is = "Group", name = "founder", members = {
            { is = "Number", name = "rank", type = "uint8", size = 1 },
            { is = "Octets", name = "name", text = true, prefix = 1 },
            { is = "Number", name = "hops", type = "uint8", size = 1 },
        } },
        { is = "Octets", name = "seen_as", text = true, prefix = 1 },
    } },
    [38] = { is = "Group", name = "ballot", members = {
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "step", type = "uint8", size = 1, names = { [0] = "PREPARE", [1] = "PROMISE", [2] = "ACCEPT", [3] = "ACCEPTED", [4] = "REJECT" } },
        { is = "Number", name = "round", type = "uint64", size = 8 },
        { is = "Number", name = "proposer", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "accepted_round", type = "uint64", size = 8 },
        { is = "Number", name = "accepted_from", type = "uint64", size = 8 },
        { is = "Octets", name = "view", prefix = 4 },
    } },
    [39] = { is = "Group", name = "holdings", members = {
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "is_last", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "complete", type = "uint64", size = 8 },
        { is = "Number", name = "knows_subscriptions", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Repeated", name = "holdings", item = { is = "Group", name = "holdings", members = {
            { is = "Octets", name = "topic", text = true, prefix = 1 },
            { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
            { is = "Number", name = "version", type = "uint64", size = 8 },
            { is = "Number", name = "log", type = "uint64", size = 8, hex = true },
            { is = "Number", name = "start", type = "uint64", size = 8 },
            { is = "Number", name = "end", type = "uint64", size = 8 },
        } }, prefix = 2 },
        { is = "Repeated", name = "enrolments", item = { is = "Group", name = "enrolments", members = {
            { is = "Number", name = "key", type = "uint64", size = 8, hex = true },
            { is = "Octets", name = "durable", text = true, prefix = 1 },
            { is = "Octets", name = "client", text = true, prefix = 1 },
            { is = "Repeated", name = "patterns", item = { is = "Octets", name = "patterns", text = true, prefix = 1 }, prefix = 2 },
            { is = "Octets", name = "where", text = true, prefix = 2 },
            { is = "Number", name = "expiry_s", type = "uint32", size = 4 },
            { is = "Number", name = "idle_s", type = "uint32", size = 4 },
            { is = "Number", name = "gap", type = "uint8", size = 1 },
            { is = "Octets", name = "owner", text = true, prefix = 1 },
        } }, prefix = 2 },
    } },
    [40] = { is = "Group", name = "fetch", members = {
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Group", name = "holding", members = {
            { is = "Octets", name = "topic", text = true, prefix = 1 },
            { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
            { is = "Number", name = "version", type = "uint64", size = 8 },
            { is = "Number", name = "log", type = "uint64", size = 8, hex = true },
            { is = "Number", name = "start", type = "uint64", size = 8 },
            { is = "Number", name = "end", type = "uint64", size = 8 },
        } },
    } },
    [41] = { is = "Group", name = "copy", members = {
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "version", type = "uint64", size = 8 },
        { is = "Number", name = "start", type = "uint64", size = 8 },
        { is = "Number", name = "nice", type = "int8", size = 1 },
        { is = "Number", name = "topic_length", type = "uint8", size = 1 },
        { is = "Octets", name = "text", text = true, size = function(values) return values["topic_length"] end },
        { is = "Octets", name = "batch" },
    } },
    [42] = { is = "Group", name = "amendment", members = {
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "version", type = "uint64", size = 8 },
        { is = "Octets", name = "topic", text = true, prefix = 1 },
        { is = "Group", name = "head", members = {
            { is = "Number", name = "log", type = "uint64", size = 8, hex = true },
            { is = "Number", name = "exists", type = "uint8", size = 1 },
            { is = "Number", name = "history", type = "uint32", size = 4 },
            { is = "Number", name = "start", type = "uint64", size = 8 },
            { is = "Number", name = "history_start", type = "uint64", size = 8 },
        } },
        { is = "Repeated", name = "places", item = { is = "Group", name = "places", members = {
            { is = "Number", name = "key", type = "uint64", size = 8, hex = true },
            { is = "Number", name = "offset", type = "uint64", size = 8 },
        } }, prefix = 4 },
        { is = "Repeated", name = "departed", item = { is = "Number", name = "departed", type = "uint64", size = 8 }, prefix = 4 },
        { is = "Repeated", name = "ended", item = { is = "Number", name = "ended", type = "uint64", size = 8 }, prefix = 4 },
    } },
    [43] = { is = "Group", name = "state", members = {
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Octets", name = "topic", text = true, prefix = 1 },
        { is = "Group", name = "head", members = {
            { is = "Number", name = "log", type = "uint64", size = 8, hex = true },
            { is = "Number", name = "exists", type = "uint8", size = 1 },
            { is = "Number", name = "history", type = "uint32", size = 4 },
            { is = "Number", name = "start", type = "uint64", size = 8 },
            { is = "Number", name = "history_start", type = "uint64", size = 8 },
        } },
        { is = "Number", name = "version", type = "uint64", size = 8 },
        { is = "Number", name = "end", type = "uint64", size = 8 },
        { is = "Number", name = "addressed_end", type = "uint64", size = 8 },
        { is = "Number", name = "common", type = "uint64", size = 8 },
        { is = "Repeated", name = "eras", item = { is = "Group", name = "eras", members = {
            { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
            { is = "Number", name = "start", type = "uint64", size = 8 },
        } }, prefix = 1 },
        { is = "Repeated", name = "places", item = { is = "Group", name = "places", members = {
            { is = "Number", name = "key", type = "uint64", size = 8, hex = true },
            { is = "Number", name = "offset", type = "uint64", size = 8 },
        } }, prefix = 4 },
        { is = "Repeated", name = "cursors", item = { is = "Group", name = "cursors", members = {
            { is = "Number", name = "stream", type = "uint64", size = 8, hex = true },
            { is = "Number", name = "reached", type = "uint64", size = 8 },
        } }, prefix = 4 },
    } },
    [44] = { is = "Group", name = "probe", members = {
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "version", type = "uint64", size = 8 },
    } },
    [45] = { is = "Group", name = "probe", members = {
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "version", type = "uint64", size = 8 },
    } },
    [46] = { is = "Group", name = "incarnation", members = {
        { is = "Number", name = "broker", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "version", type = "uint64", size = 8 },
        { is = "Octets", name = "name", text = true, prefix = 1 },
        { is = "Number", name = "knows_last_publisher", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "last_publisher", type = "uint64", size = 8 },
        { is = "Number", name = "never_published", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "is_replaying", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "has_ended", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "started_us", type = "uint64", size = 8 },
        { is = "Number", name = "left_us", type = "uint64", size = 8 },
        { is = "Number", name = "has_returners", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "keepalive_ms", type = "uint32", size = 4 },
    } },
    [47] = { is = "Group", name = "capacity", members = {
        { is = "Number", name = "room", type = "int64", size = 8 },
        { is = "Number", name = "reserve", type = "uint64", size = 8 },
        { is = "Number", name = "used", type = "uint64", size = 8 },
        { is = "Number", name = "demand", type = "uint64", size = 8 },
    } },
    [48] = { is = "Group", name = "repair", members = {
        { is = "Varint", name = "covered" },
        { is = "Octets", name = "symbol" },
    } },
    [49] = { is = "Group", name = "idle_probe", members = {
        { is = "Number", name = "after_ms", type = "uint32", size = 4 },
    } },
    [50] = { is = "Group", name = "join", members = {
        { is = "Number", name = "request", type = "uint64", size = 8 },
        { is = "Octets", name = "group", text = true, prefix = 1 },
        { is = "Number", name = "is_ordered", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "max_unacked", type = "uint32", size = 4 },
        { is = "Number", name = "ack_timeout_ms", type = "uint32", size = 4 },
        { is = "Number", name = "max_deliveries", type = "uint32", size = 4 },
        { is = "Octets", name = "dead_letter", text = true, prefix = 1 },
        { is = "Group", name = "subscribe", members = {
            { is = "Number", name = "request", type = "uint64", size = 8 },
            { is = "Number", name = "subscription", type = "uint32", size = 4 },
            { is = "Number", name = "overflow", type = "uint8", size = 1, names = { [0] = "WAIT", [1] = "DROP" } },
            { is = "Number", name = "standing_us", type = "uint64", size = 8 },
            { is = "Repeated", name = "patterns", item = { is = "Octets", name = "patterns", text = true, prefix = 1 }, prefix = 2 },
            { is = "Repeated", name = "cursors", item = { is = "Group", name = "cursors", members = {
                { is = "Number", name = "stream", type = "uint64", size = 8, hex = true },
                { is = "Number", name = "reached", type = "uint64", size = 8 },
            } }, prefix = 2 },
            { is = "Number", name = "history", type = "uint32", size = 4 },
            { is = "Octets", name = "where", text = true, prefix = 2 },
            { is = "Octets", name = "durable", text = true, prefix = 1 },
            { is = "Number", name = "expiry_s", type = "uint32", size = 4 },
            { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
            { is = "Number", name = "since_us", type = "uint64", size = 8, skippable = true },
            { is = "Number", name = "retained", type = "uint8", size = 1, names = { [1] = "IF_NEW", [2] = "ALWAYS" } },
        } },
    } },
    [51] = { is = "Group", name = "settlement", members = {
        { is = "Number", name = "request", type = "uint64", size = 8 },
        { is = "Number", name = "subscription", type = "uint32", size = 4 },
        { is = "Number", name = "prefetch", type = "uint32", size = 4 },
        { is = "Repeated", name = "ranges", item = { is = "Group", name = "ranges", members = {
            { is = "Number", name = "batch", type = "uint64", size = 8 },
            { is = "Number", name = "first", type = "uint64", size = 8 },
            { is = "Number", name = "messages", type = "uint16", size = 2 },
            { is = "Number", name = "state", type = "uint8", size = 1, names = { [0] = "TAKEN", [1] = "ACKNOWLEDGED", [2] = "REJECTED" } },
        } }, prefix = 2 },
    } },
    [52] = { is = "Group", name = "identity", members = {
        { is = "Number", name = "broker", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "version", type = "uint64", size = 8 },
        { is = "Number", name = "number", type = "uint64", size = 8 },
        { is = "Number", name = "has_store", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "has_older_subscriptions", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Repeated", name = "patterns", item = { is = "Octets", name = "patterns", text = true, prefix = 1 }, prefix = 1 },
    } },
    [53] = { is = "Group", name = "backlog_query", members = {
        { is = "Number", name = "present", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "origin", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "peer", type = "uint64", size = 8 },
    } },
    [54] = { is = "Group", name = "backlog_interest", members = {
        { is = "Number", name = "present", type = "uint8", size = 1, names = { [0] = "no", [1] = "yes" } },
        { is = "Number", name = "epoch", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "origin", type = "uint64", size = 8, hex = true },
        { is = "Number", name = "peer", type = "uint64", size = 8 },
        { is = "Octets", name = "pattern", text = true, prefix = 1 },
        { is = "Octets", name = "where", text = true, prefix = 2 },
    } },
    [55] = { is = "Group", name = "give_up", members = {
        { is = "Octets", name = "name", text = true, prefix = 1 },
    } },
}

-- The engine: registers a field for each member of the tables above, and reads packets by them.

local proto = Proto("pubsub", "pubsub-udp")
local malformed = ProtoExpert.new("pubsub.malformed", "The packet ends inside a field",
    expert.group.MALFORMED, expert.severity.ERROR)
local resend = ProtoExpert.new("pubsub.expert.resend", "Resend of a record that was taken for lost",
    expert.group.SEQUENCE, expert.severity.NOTE)
local repair = ProtoExpert.new("pubsub.expert.repair", "Repair, sent before any loss was known",
    expert.group.SEQUENCE, expert.severity.CHAT)
local hole = ProtoExpert.new("pubsub.expert.hole", "The receiver reports a fresh hole in the datagram numbers",
    expert.group.SEQUENCE, expert.severity.NOTE)
local gap = ProtoExpert.new("pubsub.expert.gap", "Gap: messages will not be delivered",
    expert.group.SEQUENCE, expert.severity.WARN)
local refusal = ProtoExpert.new("pubsub.expert.refusal", "Refused",
    expert.group.RESPONSE_CODE, expert.severity.WARN)
proto.experts = { malformed, resend, repair, hole, gap, refusal }

local MAX_SUMMARIES = 6
local KIND = {}
for value, name in pairs(KINDS) do KIND[name] = value end
local fields, types = {}, {}

-- A path keeps the type that it is given first, so the compact form shares the long form's fields.
local function field(path, label, type, ...)
    if not fields[path] then
        fields[path] = ProtoField[type](path, label, ...)
        types[path] = type
    end
    return fields[path]
end

local function label_of(name)
    return (name:lower():gsub("_", " "):gsub("^%l", string.upper))
end

local function register_bits(member)
    member.bit_fields = {}
    for name, mask in pairs(member.bits or {}) do
        local bit_field = field(member.path .. "." .. name:lower(), label_of(name), "bool", member.size * 8, nil, mask)
        table.insert(member.bit_fields, { mask = mask, field = bit_field })
    end
    table.sort(member.bit_fields, function(one, other) return one.mask < other.mask end)
end

local function register(member, parent)
    local path, label = parent .. "." .. member.name, label_of(member.name)
    member.path = path
    if member.otherwise then register(member.otherwise, parent) end
    if member.item then
        register(member.item, parent)
    elseif member.is == "Group" then
        member.field = field(path, label, "none")
        for _, inner in ipairs(member.members) do register(inner, path) end
    elseif member.is == "Octets" or member.is == "Pieces" then
        member.field = field(path, label, member.text and "string" or "bytes")
    elseif member.type == "float" or member.type == "double" then
        member.field = field(path, label, member.type)
    else
        local radix = (member.hex or member.bits) and base.HEX or base.DEC
        member.field = field(path, label, member.type or "uint64", radix, member.names)
        register_bits(member)
    end
end

local tag_field = field("pubsub.tag", "Authentication tag", "bytes")
for _, head in ipairs({ CLASSIC_HEAD, HEAD, FIRST_HEAD, LATER_HEAD }) do
    for _, member in ipairs(head) do register(member, "pubsub") end
end
for _, body in pairs(BODIES) do register(body, "pubsub") end
for _, part in ipairs({ ENVELOPE, COMPACT_ACK, ABRIDGED_HEAD, ABRIDGED_BATCH, REPAIR_HEAD }) do
    register(part, "pubsub")
end
local marks_field = field("pubsub.envelope.marks", "Marks", "bytes")
local kind_field = field("pubsub.kind", "Kind", "uint8", base.DEC, KINDS)
local windowed_field = field("pubsub.windowed", "Windowed", "bool")
local compact_field = field("pubsub.compact", "Compact", "bool")
local topic_name_field = field("pubsub.topic_name", "Topic name", "string")
local covered_number_field = field("pubsub.repair.numbers", "Covers datagram", "uint64")
local text_field = field("pubsub.text", "Text", "string")
local rest_field = field("pubsub.rest", "Further bytes", "bytes")
local ciphertext_field = field("pubsub.ciphertext", "Ciphertext", "bytes")
local all_fields = {}
for _, one in pairs(fields) do all_fields[#all_fields + 1] = one end
proto.fields = all_fields

-- This stands in for a tree where fields are only looked at.
local NO_TREE = {}
for _, method in ipairs({ "add", "add_packet_field", "set_generated" }) do
    NO_TREE[method] = function() return NO_TREE end
end

-- A cursor is { tvb, at, stop, packet_stop }, of which the last may lie beyond the capture's end.
-- Once it has run out inside a field, it is `short` and gives nothing more.

local function take(cursor, size)
    if cursor.short or size < 0 or cursor.at + size > cursor.stop then
        cursor.short = true
        return nil
    end
    cursor.at = cursor.at + size
    return cursor.tvb(cursor.at - size, size)
end

local function number(range)
    return range:len() > 4 and range:uint64():tonumber() or range:uint()
end

local function extent(member, formula, cursor, values)
    if not member.prefix then return formula and formula(values) end
    local prefix = take(cursor, member.prefix)
    return prefix and number(prefix) or 0
end

local function add_octets(member, cursor, tree, size)
    if size == 0 then return "" end
    local range = take(cursor, size)
    if not range then return nil end
    if not member.text then
        tree:add(member.field, range)
        return nil
    end
    tree:add_packet_field(member.field, range, ENC_UTF_8)
    return range:string(ENC_UTF_8)
end

-- Shows an integer that is not the bytes of `range` as they stand. One without a range is marked as generated.
local function add_integer(member, tree, range, value)
    local shown = value
    if types[member.path] ~= "uint64" then
        shown = math.floor(math.max(0, math.min(type(value) == "number" and value or value:tonumber(), 0xFFFFFFFF)))
    elseif type(value) == "number" then
        shown = UInt64.new(math.max(0, math.min(value, 2 ^ 63)))
    end
    if not range then return tree:add(member.field, shown):set_generated() end
    local item = tree:add(member.field, range, shown)
    for _, one in ipairs(member.bit_fields) do item:add(one.field, range, shown) end
end

-- Each reader returns the member's value. That of an integer on the wire also returns its range.
local readers = {}
local TAKES_NO_BYTES = { Implied = true, ImpliedSizes = true }

local function read(member, cursor, tree, values)
    return readers[member.is](member, cursor, tree, values)
end

local function chosen(member, values)
    if member.is ~= "Conditional" then return member end
    return member.condition(values) ~= 0 and member.item or member.otherwise
end

-- An older node leaves out the newer fields, so a body may end between two members. It is then `_incomplete`.
-- As in construct, `_` holds the values around these.
local function read_all(members, cursor, tree, outer, last_name)
    local values = { _ = outer, _tree = tree, _ranges = {} }
    for _, listed in ipairs(members) do
        if cursor.short then break end
        local member = chosen(listed, values)
        if member and cursor.at == cursor.stop and not TAKES_NO_BYTES[member.is] then
            values._incomplete = true
            break
        end
        if member then values[member.name], values._ranges[member.name] = read(member, cursor, tree, values) end
        if listed.name == last_name then break end
    end
    return values
end

function readers.Number(member, cursor, tree)
    if member.skippable and cursor.at < cursor.stop and cursor.at + member.size > cursor.stop then return 0 end
    local range = take(cursor, member.size)
    if not range then return nil end
    local item = tree:add(member.field, range)
    for _, one in ipairs(member.bit_fields or {}) do item:add(one.field, range) end
    return number(range), range
end

function readers.Varint(member, cursor, tree)
    local start, value = cursor.at, UInt64.new(0)
    for shift = 0, 63, 7 do
        local byte = take(cursor, 1)
        if not byte then return nil end
        value = value + UInt64.new(byte:uint() % 0x80):lshift(shift)
        if byte:uint() < 0x80 then
            local range = cursor.tvb(start, cursor.at - start)
            add_integer(member, tree, range, value)
            return value:tonumber(), range
        end
    end
    cursor.short = true
end

function readers.Converted(member, cursor, tree, values)
    local sent, range = read(member.item, cursor, NO_TREE, values)
    if not sent then return nil end
    values[member.name] = sent
    local shown = member.shown(values)
    add_integer(member.item, tree, range, shown)
    return shown, range
end

function readers.Implied(member, _, tree, values)
    local value = member.value(values)
    add_integer(member, tree, nil, value)
    return value
end

function readers.ImpliedSizes(member, cursor, tree, values)
    local size = cursor.packet_stop - cursor.at - ((values[member.less] or {})[1] or 0)
    add_integer(member, tree, nil, size)
    return { size }
end

function readers.Octets(member, cursor, tree, values)
    return add_octets(member, cursor, tree, extent(member, member.size, cursor, values) or cursor.stop - cursor.at)
end

function readers.Pieces(member, cursor, tree, values)
    for _, size in ipairs(values[member.sizes] or {}) do add_octets(member, cursor, tree, size) end
end

function readers.Repeated(member, cursor, tree, values)
    local count, items = extent(member, member.count, cursor, values), {}
    for place = 1, count or cursor.stop - cursor.at do
        if cursor.at == cursor.stop and count then cursor.short = true end
        if cursor.at == cursor.stop or cursor.short then break end
        items[place] = read(member.item, cursor, tree, values)
    end
    return items
end

function readers.Group(member, cursor, tree, outer)
    local start = cursor.at
    local subtree = tree:add(member.field, cursor.tvb(start, cursor.stop - start))
    local values = read_all(member.members, cursor, subtree, outer)
    subtree:set_len(cursor.at - start)
    return values
end

-- Returns the pair of varints with the one at this place implied.
local function implying(pair, place, value)
    local members = { pair.members[1], pair.members[2] }
    local implied = { is = "Implied", value = function() return value end }
    members[place] = setmetatable(implied, { __index = members[place] })
    return { is = "Group", field = pair.field, members = members }
end

function readers.Ranges(member, cursor, tree, values)
    for left = member.count(values), 1, -2 do
        if cursor.at == cursor.stop then cursor.short = true end
        if cursor.short then break end
        read(left > 1 and member.item or implying(member.item, 2, 0), cursor, tree, values)
    end
end

function readers.Confirmations(member, cursor, tree, values)
    local first = values._.topic ~= 0 and read(implying(member.item, 1, values._.topic), cursor, tree, values)
    local items = readers.Repeated(member, cursor, tree, values)
    if first then table.insert(items, 1, first) end
    return items
end

local function has(flags, flag)
    return bit.band(flags, flag) ~= 0
end

local function whole(value)
    return string.format("%.0f", value)
end

local function start_packet(tvb, start, stop, tree, kind, windowed, compact)
    local name = KINDS[kind] or "type " .. kind
    local subtree = tree:add(proto, tvb(start, stop - start)):append_text(", " .. name)
    subtree:add(windowed_field, tvb(start, 1), windowed and 1 or 0)
    subtree:add(compact_field, tvb(start, 1), compact and 1 or 0)
    subtree:add(kind_field, tvb(start, 1), kind)
    return subtree, { tvb = tvb, at = start, stop = stop }, name
end

-- It is read from the end, and is believed if it takes up exactly what the body left.
local function read_envelope(cursor, tree)
    local left = cursor.stop - cursor.at
    local marks_size = left
    for _, member in ipairs(ENVELOPE.members) do marks_size = marks_size - member.size end
    local size_of_length = ENVELOPE.members[#ENVELOPE.members].size
    if marks_size < 0 or cursor.tvb(cursor.stop - size_of_length, size_of_length):uint() ~= marks_size then return end
    local subtree = tree:add(ENVELOPE.field, cursor.tvb(cursor.at, left))
    add_octets({ field = marks_field }, cursor, subtree, marks_size)
    read_all(ENVELOPE.members, cursor, subtree)
end

-- What a packet between brokers is about: the first of these fields that its body has.
local SUBJECTS = { "pattern", "command", "topic", "name", "client" }

local function subject_of(kind, body)
    if kind < KIND.LINKS then return "" end
    for _, name in ipairs(SUBJECTS) do
        if (body[name] or "") ~= "" then return " " .. body[name] .. (body.present == 0 and " (withdrawn)" or "") end
    end
    return ""
end

local topic_names, bindings = {}, {}
function proto.init() topic_names, bindings = {}, {} end

local function channel_of(head, from_listener, topic)
    return table.concat({ whole(head.connection), tostring(from_listener), whole(topic) }, " ")
end

-- Shows the topic's name if its channel's CREATION has been seen, and returns it for the summary.
local function add_topic_name(channel, tree)
    if not topic_names[channel] then return "" end
    tree:add(topic_name_field, topic_names[channel]):set_generated()
    return " " .. topic_names[channel]
end

-- A confirmation is about a channel of the other direction. Returns words for the summary.
local function add_confirmed_names(head, confirmations)
    local words = ""
    for place, each in ipairs(confirmations) do
        if not each.confirmed then break end
        local name = add_topic_name(channel_of(head, not has(head.flags, FLAGS.FROM_LISTENER), each.topic), each._tree)
        if place == 1 then words = " (confirms" .. name .. (#confirmations > 1 and " and others)" or ")") end
    end
    return words
end

-- Remembers the stream and the publisher that an abridged batch binds, or else shows those of its binding.
local function follow_binding(channel, batch)
    local key = channel .. " " .. whole(batch.binding)
    if batch.stream then
        bindings[key] = { stream = batch._ranges.stream:uint64(), publisher = batch.publisher }
    elseif bindings[key] and batch.first then
        for _, name in ipairs({ "stream", "publisher" }) do
            local value = bindings[key][name]
            if value then batch._tree:add(fields["pubsub.publication." .. name], value):set_generated() end
        end
    end
end

local function add_covered_numbers(head, body)
    for distance = REPAIR_WINDOW, 1, -1 do
        if distance < head.number and math.floor(body.covered / 2 ^ (distance - 1)) % 2 == 1 then
            body._tree:add(covered_number_field, UInt64.new(head.number) - distance):set_generated()
        end
    end
end

-- Shows the bytes up to `stop`, or as many of them as were captured.
local function add_up_to(stop, field_of_bytes, cursor, tree)
    stop = math.min(stop, cursor.tvb:len())
    if cursor.at >= stop then return end
    tree:add(field_of_bytes, cursor.tvb(cursor.at, stop - cursor.at))
    cursor.at = stop
end

local function member_named(group, name)
    for _, member in ipairs(group.members) do
        if member.name == name then return member end
    end
end

-- In a compact packet or a stamped fragment, a sealed batch has readable delays after its encrypted name.
local function read_sealed_delays(cursor, tree, batch, body_stop)
    if not batch.publisher_length or not has(batch.options, HAS_DELAYS) then return end
    add_up_to(math.min(cursor.at + batch.publisher_length, body_stop), ciphertext_field, cursor, tree)
    cursor.stop = math.min(body_stop, cursor.tvb:len())
    read(member_named(BODIES[KIND.PUBLICATION], "delays_us").item, cursor, batch._tree, batch)
end

-- Returns the body's layout, and for a sealed one the most bytes that are readable.
local function layout_of_body(kind, flags, compact)
    local sealed = has(flags, FLAGS.SEALED)
    if not compact then return BODIES[kind], READABLE[kind] or 0 end
    if kind <= KIND.NAK then return COMPACT_ACK, MAX_DATAGRAM end
    if has(flags, FLAGS.ABRIDGED) then return sealed and ABRIDGED_HEAD or ABRIDGED_BATCH, MAX_DATAGRAM end
    if kind == KIND.REPAIR and sealed then return REPAIR_HEAD, MAX_DATAGRAM end
    return BODIES[kind], READABLE_IF_COMPACT[kind] or 0
end

-- Shows all that follows a packet's head, and returns the body's values.
local function read_body(packet, head, cursor, tree)
    local kind, stop, body = packet.kind, packet.stop, {}
    local opaque, sealed = (head.offset or 0) > 0, has(head.flags, FLAGS.SEALED)
    local body_stop = sealed and not packet.compact and has(head.flags, FLAGS.TAGGED) and stop - TAG_SIZE or stop
    if body_stop < cursor.at then cursor.short, body_stop = true, cursor.at end
    local layout, readable = layout_of_body(kind, head.flags, packet.compact)
    if sealed then cursor.stop = math.min(cursor.stop, body_stop, cursor.at + readable) end
    if layout and not opaque and not cursor.short and cursor.at < cursor.stop then
        body = read(layout, cursor, tree, head)
    end
    if sealed then
        if head.stamp or packet.compact then read_sealed_delays(cursor, tree, body, body_stop) end
        add_up_to(body_stop, ciphertext_field, cursor, tree)
        add_up_to(stop, tag_field, cursor, tree)
    elseif ENVELOPED[kind] and not (opaque or packet.ends_early or cursor.short) then
        read_envelope(cursor, tree)
    end
    add_up_to(stop, rest_field, cursor, tree)
    return body
end

-- Returns the packet at `start`, with its head as far as the length. Returns nil if that cannot be read.
-- A compact datagram's later packets take some fields from the packet `before`.
local function locate(tvb, start, before)
    if start >= tvb:len() then return nil end
    local type = tvb(start, 1):uint()
    local compact, windowed = has(type, COMPACT), has(type, WINDOWED)
    if not windowed and not (compact and before and before.compact) then return nil end
    local layout = not compact and HEAD or windowed and FIRST_HEAD or LATER_HEAD
    local cursor = { tvb = tvb, at = start, stop = tvb:len() }
    local head = read_all(layout, cursor, NO_TREE, before and before.head, "length")
    if not head.length then return nil end
    local stop = cursor.at + head.length
    return {
        kind = bit.band(type, KIND_MASK), compact = compact, layout = layout, head = head, start = start, stop = stop,
        ends_early = stop > tvb:len() or has(head.flags, FLAGS.FRAGMENT),
    }
end

-- Returns the text of the refusal that a body holds, or nil. A sealed body has no readable code, and gives nil.
local function refusal_in(kind, body)
    local code = REFUSALS[body.code]
    if kind == KIND.CTS and body.verdict == REFUSE then return "Connection refused" .. (code and ": " .. code or "") end
    if kind == KIND.MESSAGE and code then return "Refused: " .. code end
    for _, taken in ipairs(kind == KIND.RECEIPT and body.taken or {}) do
        if REFUSALS[taken.code] then return "Refused: " .. REFUSALS[taken.code] end
    end
end

-- Adds the items of Wireshark's Expert Information. All but refusals need only the head, which is never encrypted.
local function add_expert_items(packet, head, body, tree)
    local kind, refused = packet.kind, refusal_in(packet.kind, body)
    if has(head.flags, FLAGS.RETRANSMISSION) then tree:add_proto_expert_info(resend) end
    if kind == KIND.REPAIR then
        tree:add_proto_expert_info(repair, "Repair symbol")
    elseif packet.compact and has(head.flags, FLAGS.REDUNDANT) then
        tree:add_proto_expert_info(repair, "Redundant copy")
    end
    if kind == KIND.NAK then tree:add_proto_expert_info(hole) end
    if kind == KIND.GAP and (head.offset or 0) == 0 then tree:add_proto_expert_info(gap) end
    if refused then tree:add_proto_expert_info(refusal, refused) end
end

-- Returns a summary.
local function dissect_packet(tvb, packet, tree)
    local kind, captured_stop = packet.kind, math.min(packet.stop, tvb:len())
    local subtree, cursor, summary = start_packet(tvb, packet.start, captured_stop, tree, kind, true, packet.compact)
    cursor.packet_stop = packet.stop
    local head = read_all(packet.layout, cursor, subtree, packet.head._)
    cursor.short = cursor.short or head._incomplete
    local body = read_body(packet, head, cursor, subtree)
    if packet.stop > tvb:reported_len() or (cursor.short and not packet.ends_early) then
        subtree:add_proto_expert_info(malformed)
    end
    add_expert_items(packet, head, body, subtree)

    local channel = channel_of(head, has(head.flags, FLAGS.FROM_LISTENER), head.topic)
    if kind <= KIND.NAK then
        summary = summary .. add_confirmed_names(head, body.confirmations or {})
    elseif head.topic ~= 0 then
        if kind == KIND.CREATION and body.name then topic_names[channel] = body.name end
        summary = summary .. add_topic_name(channel, subtree)
    end
    if body.binding then follow_binding(channel, body) end
    if kind == KIND.REPAIR and body.covered then add_covered_numbers(head, body) end
    summary = summary .. subject_of(kind, body)
    if has(head.flags, FLAGS.FRAGMENT) then summary = summary .. " (fragment)" end
    if has(head.flags, FLAGS.RETRANSMISSION) then summary = summary .. " (resent)" end
    if packet.compact and has(head.flags, FLAGS.REDUNDANT) then summary = summary .. " (redundant)" end
    return summary
end

local function is_cut(tvb)
    return tvb:len() < tvb:reported_len()
end

local function dissect_windowed(tvb, first, tree)
    local summaries, packet, stop = {}, first, 0
    while packet do
        summaries[#summaries + 1], stop = dissect_packet(tvb, packet, tree), packet.stop
        packet = locate(tvb, stop, packet)
    end
    if stop < tvb:len() and not is_cut(tvb) then
        tree:add(proto, tvb(stop)):add(rest_field, tvb(stop)):add_proto_expert_info(malformed)
    end
    local shown = table.concat(summaries, ", ", 1, math.min(#summaries, MAX_SUMMARIES))
    local sealed = has(first.head.flags, FLAGS.SEALED) and " sealed " or " "
    return "#" .. whole(first.head.number) .. sealed .. shown .. (#summaries > MAX_SUMMARIES and ", ..." or "")
end

-- The text, and all after it.
local function classic_body(tvb)
    local body = tvb:len() > CLASSIC_HEAD_SIZE and tvb:raw(CLASSIC_HEAD_SIZE) or ""
    local nul = body:find("\0", 1, true) or #body + 1
    return body:sub(1, nul - 1), body:sub(nul)
end

local function dissect_classic(tvb, tree)
    local subtree, cursor, summary = start_packet(tvb, 0, tvb:len(), tree, tvb(0, 1):uint())
    read_all(CLASSIC_HEAD, cursor, subtree)
    local text = add_octets({ field = text_field, text = true }, cursor, subtree, #classic_body(tvb))
    return "classic " .. summary .. " " .. text
end

local function dissect(tvb, pinfo, tree)
    local first = locate(tvb, 0)
    if not first and (tvb:len() < CLASSIC_HEAD_SIZE or tvb(0, 1):uint() >= WINDOWED) then return 0 end
    pinfo.cols.protocol = "PUBSUB"
    pinfo.cols.info = first and dissect_windowed(tvb, first, tree) or dissect_classic(tvb, tree)
    return tvb:len()
end

-- A compact head has no run of zero bytes to tell it from noise, so its fields have to agree with each other.
local function looks_compact(packet)
    local kind, head = packet.kind, packet.head
    if head.topic >= 2 ^ 24 or (has(head.flags, FLAGS.ABRIDGED) and kind ~= KIND.PUBLICATION) then return false end
    if has(head.flags, FLAGS.SEQUENCED) then return kind > KIND.NAK and not UNNUMBERED[kind] end
    if has(head.flags, FLAGS.FRAGMENT + FLAGS.REDUNDANT + FLAGS.ABRIDGED) then return false end
    if kind > KIND.NAK then return head.sequence == 0 end
    return packet.layout == FIRST_HEAD and head.sequence > 0 and head.length > head.sequence
end

-- Packets of one connection fill the payload exactly, and no datagram number gets near 2^48.
local function looks_windowed(tvb)
    local first = locate(tvb, 0)
    local packet, stop = first, 0
    while packet do
        local head = packet.head
        local counts = UNNUMBERED[packet.kind] or (head.number > 0 and head.number < 2 ^ 48)
        local fits = packet.stop - packet.start <= MAX_DATAGRAM
        if not (counts and fits and head.connection == first.head.connection) then return false end
        if packet.compact and not looks_compact(packet) then return false end
        stop, packet = packet.stop, locate(tvb, packet.stop, packet)
    end
    local next_is_cut = is_cut(tvb) and stop < tvb:reported_len() and (stop >= tvb:len() or tvb(stop, 1):uint() >= COMPACT)
    return stop > 0 and (stop == tvb:reported_len() or next_is_cut)
end

-- The header is too small to tell from noise, so it takes a small topic number, and text with only NULs after it.
local function looks_classic(tvb)
    if tvb:len() <= CLASSIC_HEAD_SIZE or tvb:reported_len() > MAX_DATAGRAM then return false end
    local head = read_all(CLASSIC_HEAD, { tvb = tvb, at = 0, stop = CLASSIC_HEAD_SIZE }, NO_TREE)
    if head.type > KIND.MESSAGE or head.topic > 0xFFFF then return false end
    local text, padding = classic_body(tvb)
    return #text > 0 and not text:find("[\1-\8\14-\31]") and padding == ("\0"):rep(#padding)
end

proto.dissector = dissect
DissectorTable.get("udp.port"):add(DEFAULT_PORT, proto)
proto:register_heuristic("udp", function(tvb, pinfo, tree)
    return (looks_windowed(tvb) or looks_classic(tvb)) and dissect(tvb, pinfo, tree) > 0
end)
