-- The engine: registers a field for each member of the tables above, and reads packets by them.

local proto = Proto("pubsub", "pubsub-udp")
local malformed = ProtoExpert.new("pubsub.malformed", "The packet ends inside a field",
    expert.group.MALFORMED, expert.severity.ERROR)
proto.experts = { malformed }

local KIND_MASK = WINDOWED - 1
local MAX_SUMMARIES = 6
local fields = {}

local function field(path, label, type, ...)
    fields[path] = fields[path] or ProtoField[type](path, label, ...)
    return fields[path]
end

local function register(member, parent)
    local path = parent .. "." .. member.name
    local label = member.name:gsub("_", " "):gsub("^%l", string.upper)
    if member.item then
        register(member.item, parent)
    elseif member.is == "Group" then
        member.field = field(path, label, "none")
        for _, inner in ipairs(member.members) do register(inner, path) end
    elseif member.is ~= "Number" then
        member.field = field(path, label, member.text and "string" or "bytes")
    elseif member.type == "float" or member.type == "double" then
        member.field = field(path, label, member.type)
    else
        member.field = field(path, label, member.type, member.hex and base.HEX or base.DEC, member.names)
    end
end

field("pubsub.flags", "Flags", "uint8", base.HEX)
for _, head in ipairs({ CLASSIC_HEAD, HEAD }) do
    for _, member in ipairs(head) do register(member, "pubsub") end
end
for _, body in pairs(BODIES) do register(body, "pubsub") end
register(ENVELOPE, "pubsub")
local marks_field = field("pubsub.envelope.marks", "Marks", "bytes")
local kind_field = field("pubsub.kind", "Kind", "uint8", base.DEC, KINDS, KIND_MASK)
local windowed_field = field("pubsub.windowed", "Windowed", "bool", 8, nil, WINDOWED)
local topic_name_field = field("pubsub.topic_name", "Topic name", "string")
local text_field = field("pubsub.text", "Text", "string")
local rest_field = field("pubsub.rest", "Further bytes", "bytes")
local ciphertext_field = field("pubsub.ciphertext", "Ciphertext", "bytes")
local tag_field = field("pubsub.tag", "Authentication tag", "bytes")
local flag_fields = {}
for name, mask in pairs(FLAGS) do
    local label = name:lower():gsub("_", " "):gsub("^%l", string.upper)
    flag_fields[mask] = field("pubsub.flags." .. name:lower(), label, "bool", 8, nil, mask)
end
local all_fields = {}
for _, one in pairs(fields) do all_fields[#all_fields + 1] = one end
proto.fields = all_fields

-- A cursor is { tvb, at, stop }. Once it has run out inside a field, it is `short` and gives nothing more.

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

local readers = {}

local function read(member, cursor, tree, values)
    return readers[member.is](member, cursor, tree, values)
end

-- An older node leaves out the newer fields, so a body may end between two members.
local function read_all(members, cursor, tree)
    local values = {}
    for _, member in ipairs(members) do
        if cursor.short or cursor.at == cursor.stop then break end
        values[member.name] = read(member, cursor, tree, values)
    end
    return values
end

function readers.Number(member, cursor, tree)
    local range = take(cursor, member.size)
    if not range then return nil end
    local item = tree:add(member.field, range)
    if member.field == fields["pubsub.flags"] then
        for power = 0, 7 do
            local flag = flag_fields[bit.lshift(1, power)]
            if flag then item:add(flag, range) end
        end
    end
    return number(range)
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

function readers.Group(member, cursor, tree)
    local start = cursor.at
    local subtree = tree:add(member.field, cursor.tvb(start, cursor.stop - start))
    local values = read_all(member.members, cursor, subtree)
    subtree:set_len(cursor.at - start)
    return values
end

function readers.Conditional(member, cursor, tree, values)
    if member.condition(values) ~= 0 then return read(member.item, cursor, tree, values) end
end

local function fixed(tvb, start, name)
    return tvb(start + PLACES[name][1], PLACES[name][2])
end

local function has(flags, flag)
    return bit.band(flags, flag) ~= 0
end

local function start_packet(tvb, start, stop, tree)
    local kind = bit.band(tvb(start, 1):uint(), KIND_MASK)
    local name = KINDS[kind] or "type " .. kind
    local subtree = tree:add(proto, tvb(start, stop - start)):append_text(", " .. name)
    subtree:add(windowed_field, tvb(start, 1))
    subtree:add(kind_field, tvb(start, 1))
    return subtree, { tvb = tvb, at = start, stop = stop }, kind, name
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
    if kind < FIRST_PEERING_KIND then return "" end
    for _, name in ipairs(SUBJECTS) do
        if (body[name] or "") ~= "" then return " " .. body[name] .. (body.present == 0 and " (withdrawn)" or "") end
    end
    return ""
end

local topic_names = {}
function proto.init() topic_names = {} end

local function topic_name(tvb, start, head, kind, body)
    if head.topic == 0 then return nil end
    local direction = bit.band(head.flags, FLAGS.FROM_LISTENER)
    local channel = table.concat({ fixed(tvb, start, "connection"):bytes():tohex(), direction, head.topic }, " ")
    if KINDS[kind] == "CREATION" and body.name then topic_names[channel] = body.name end
    return topic_names[channel]
end

-- What follows the readable start of a sealed body. The capture may end before `stop`.
local function read_sealed(cursor, tree, body_stop, stop)
    for _, part in ipairs({ { ciphertext_field, body_stop }, { tag_field, stop } }) do
        cursor.stop = math.min(part[2], cursor.tvb:len())
        if cursor.at < cursor.stop then tree:add(part[1], cursor.tvb(cursor.at, cursor.stop - cursor.at)) end
        cursor.at = cursor.stop
    end
end

-- Returns a summary, and where the next packet starts.
local function dissect_packet(tvb, start, tree)
    local stop = start + HEAD_SIZE + fixed(tvb, start, "length"):uint()
    local subtree, cursor, kind, summary = start_packet(tvb, start, math.min(stop, tvb:len()), tree)
    local head, body = read_all(HEAD, cursor, subtree), {}
    local opaque, sealed = (head.offset or 0) > 0, has(head.flags, FLAGS.SEALED)
    local body_stop = sealed and has(head.flags, FLAGS.TAGGED) and stop - TAG_SIZE or stop
    if body_stop < cursor.at then cursor.short, body_stop = true, cursor.at end
    if sealed then cursor.stop = math.min(cursor.stop, body_stop, cursor.at + (READABLE[kind] or 0)) end
    if BODIES[kind] and not opaque and not cursor.short and cursor.at < cursor.stop then
        body = read(BODIES[kind], cursor, subtree)
    end
    local ends_early = stop > tvb:len() or has(head.flags, FLAGS.FRAGMENT)
    if sealed then
        read_sealed(cursor, subtree, body_stop, stop)
    elseif ENVELOPED[kind] and not (opaque or ends_early or cursor.short) then
        read_envelope(cursor, subtree)
    end
    if cursor.at < cursor.stop then subtree:add(rest_field, tvb(cursor.at, cursor.stop - cursor.at)) end
    if stop > tvb:reported_len() or (cursor.short and not ends_early) then
        subtree:add_proto_expert_info(malformed)
    end

    local name = topic_name(tvb, start, head, kind, body)
    if name then
        subtree:add(topic_name_field, name):set_generated()
        summary = summary .. " " .. name
    end
    summary = summary .. subject_of(kind, body)
    if has(head.flags, FLAGS.FRAGMENT) then summary = summary .. " (fragment)" end
    if has(head.flags, FLAGS.RETRANSMISSION) then summary = summary .. " (resent)" end
    return summary, stop
end

local function dissect_windowed(tvb, tree)
    local summaries, start = {}, 0
    while start + HEAD_SIZE <= tvb:len() do
        summaries[#summaries + 1], start = dissect_packet(tvb, start, tree)
    end
    local shown = table.concat(summaries, ", ", 1, math.min(#summaries, MAX_SUMMARIES))
    local datagram_number = tostring(fixed(tvb, 0, "number"):uint64())
    local sealed = has(fixed(tvb, 0, "flags"):uint(), FLAGS.SEALED) and " sealed " or " "
    return "#" .. datagram_number .. sealed .. shown .. (#summaries > MAX_SUMMARIES and ", ..." or "")
end

-- The text, and all after it.
local function classic_body(tvb)
    local body = tvb:len() > CLASSIC_HEAD_SIZE and tvb:raw(CLASSIC_HEAD_SIZE) or ""
    local nul = body:find("\0", 1, true) or #body + 1
    return body:sub(1, nul - 1), body:sub(nul)
end

local function dissect_classic(tvb, tree)
    local subtree, cursor, _, summary = start_packet(tvb, 0, tvb:len(), tree)
    read_all(CLASSIC_HEAD, cursor, subtree)
    local text = add_octets({ field = text_field, text = true }, cursor, subtree, #classic_body(tvb))
    return "classic " .. summary .. " " .. text
end

local function dissect(tvb, pinfo, tree)
    local windowed = tvb:len() > 0 and tvb(0, 1):uint() >= WINDOWED
    if tvb:len() < (windowed and HEAD_SIZE or CLASSIC_HEAD_SIZE) then return 0 end
    pinfo.cols.protocol = "PUBSUB"
    pinfo.cols.info = (windowed and dissect_windowed or dissect_classic)(tvb, tree)
    return tvb:len()
end

-- Packets of one connection fill the payload exactly, and no datagram number gets near 2^48.
local function looks_windowed(tvb)
    local start = 0
    while start + HEAD_SIZE <= tvb:len() do
        local kind = tvb(start, 1):uint() - WINDOWED
        local size = HEAD_SIZE + fixed(tvb, start, "length"):uint()
        local datagram_number = number(fixed(tvb, start, "number"))
        local counts = UNNUMBERED[kind] or (datagram_number > 0 and datagram_number < 2 ^ 48)
        local same = fixed(tvb, start, "connection"):uint64() == fixed(tvb, 0, "connection"):uint64()
        if kind < 0 or size > MAX_DATAGRAM or not counts or not same then return false end
        start = start + size
    end
    local cut = tvb:len() < tvb:reported_len()
    return start > 0 and (start == tvb:reported_len() or (cut and start + HEAD_SIZE <= tvb:reported_len()))
end

-- The header is too small to tell from noise, so it takes a small topic number, and text with only NULs after it.
local function looks_classic(tvb)
    if tvb:len() <= CLASSIC_HEAD_SIZE or tvb:reported_len() > MAX_DATAGRAM then return false end
    if tvb(0, 1):uint() > LAST_CLASSIC_KIND or fixed(tvb, 0, "topic"):uint() > 0xFFFF then return false end
    local text, padding = classic_body(tvb)
    return #text > 0 and not text:find("[\1-\8\14-\31]") and padding == ("\0"):rep(#padding)
end

proto.dissector = dissect
DissectorTable.get("udp.port"):add(DEFAULT_PORT, proto)
proto:register_heuristic("udp", function(tvb, pinfo, tree)
    return (looks_windowed(tvb) or looks_classic(tvb)) and dissect(tvb, pinfo, tree) > 0
end)
