package record

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// Slots is the most waiters that a queue holds. Each entry makes every write dearer.
	Slots = 32

	// An entry is an annotation from leaselock/queue-00 to -31.
	entryPrefix = Prefix + "queue-"
	maxTicket   = 1 << 62

	// queueManager is a field manager apart from the holders', so that queue writes do not look like renewals.
	queueManager = "leaselock-queue"
	// queuedLabel is set by the first waiter and stays, so that queueManager keeps its entry in managedFields.
	queuedLabel = Prefix + "queued"

	// maxCleared bounds the stray annotations that one write removes, since a patch has a limit on its length.
	maxCleared = 128
	// holdReserve is the annotation space that waiters leave to the next holder.
	holdReserve = 4 << 10
)

var entryKeys = numberedKeys(entryPrefix, Slots)

// An Entry is a waiter's place in the queue. The zero Ticket stands behind everyone.
type Entry struct {
	Ticket int64
	Holder string // the holderIdentity that it will have
	// Written, TTL and Limit are zero in an entry of format 1, which waits for an exclusive hold.
	Written time.Time
	TTL     time.Duration
	Limit   int
	// Allowance is the extra time that the waiter asks for to take its turn. It is zero until it has been overtaken.
	Allowance time.Duration

	Slot int
	text string
}

// Name returns the waiter's identity.
func (e Entry) Name() string { return identityOf(e.Holder) }

// Arrived returns about when the waiter first joined. A refreshed entry keeps that time.
func (e Entry) Arrived() time.Time { return time.UnixMicro(e.Ticket) }

// AcceptsHandOver reports whether a releasing holder may make this waiter the holder.
func (e Entry) AcceptsHandOver() bool { return e.TTL > 0 && e.Limit == Exclusive }

func (e Entry) compare(other Entry) int {
	return cmp.Or(cmp.Compare(e.Ticket, other.Ticket), strings.Compare(e.Holder, other.Holder))
}

// String gives "<ticket> <holder> <written> <ttl> <limit>", and then any allowance. An earlier format that cannot
// read it takes all after the ticket for the holder of an exclusive hold. It cuts that at its last underscore to
// name the waiter, so it still shows the right name.
func (e Entry) String() string {
	text := fmt.Sprintf("%d %s %d %d %d", e.Ticket, e.Holder, e.Written.UnixMicro(), seconds(e.TTL), e.Limit)
	if e.Allowance > 0 {
		text += fmt.Sprint(" ", e.Allowance.Milliseconds())
	}
	return text
}

func parseEntry(slot int, text string) (Entry, bool) {
	number, holder, _ := strings.Cut(text, " ")
	ticket, err := strconv.ParseInt(number, 10, 64)
	e := Entry{Ticket: ticket, Holder: holder, Slot: slot, text: text}
	nonce := strings.LastIndexByte(holder, '_')
	if fields := strings.Split(holder[nonce+1:], " "); nonce > 0 && (len(fields) == 4 || len(fields) == 5) {
		written, writtenErr := strconv.ParseInt(fields[1], 10, 64)
		ttl, ttlErr := strconv.ParseInt(fields[2], 10, 32)
		limit, limitErr := strconv.Atoi(fields[3])
		if cmp.Or(writtenErr, ttlErr, limitErr) == nil && ttl > 0 && limit >= 0 && limit <= MaxLimit {
			e.Holder, e.Written = holder[:nonce+1+len(fields[0])], time.UnixMicro(written)
			e.TTL, e.Limit = time.Duration(ttl)*time.Second, limit
			// One that is absent or unreadable is zero.
			allowance, _ := strconv.ParseUint(append(fields, "")[4], 10, 31)
			e.Allowance = min(time.Duration(allowance)*time.Millisecond, e.TTL)
		}
	}
	return e, err == nil && ticket > 0 && ticket <= maxTicket && holder != ""
}

// A Queue is the waiters on a Lease.
type Queue struct {
	Entries []Entry // first in line first

	r    Record
	junk []string // the keys of malformed entries
}

// Queue reads the queue.
func (r Record) Queue() Queue {
	q := Queue{r: r}
	for key, text := range r.Annotations {
		if !strings.HasPrefix(key, entryPrefix) {
			continue
		}
		slot, isSlot := slices.BinarySearch(entryKeys, key)
		if e, ok := parseEntry(slot, text); ok && isSlot {
			q.Entries = append(q.Entries, e)
		} else {
			q.junk = append(q.junk, key)
		}
	}
	slices.SortFunc(q.Entries, func(a, b Entry) int { return cmp.Or(a.compare(b), a.Slot-b.Slot) })
	slices.Sort(q.junk)
	return q
}

// Written returns when anyone last joined or refreshed an entry, by the server's clock. It is zero if unknown.
func (q Queue) Written() time.Time { return q.r.managers.queueWritten }

// NextTicket returns a ticket behind all that are in line. Counting from the time as well keeps newcomers
// in order who have not seen each other's entries, and needs no clock to be right for those who have.
func (q Queue) NextTicket(now time.Time) int64 {
	ticket := max(now.UnixMicro(), 1)
	if n := len(q.Entries); n > 0 {
		ticket = max(ticket, q.Entries[n-1].Ticket+1)
	}
	return min(ticket, maxTicket)
}

// Ahead returns those who stand in front of e, whether or not e is in the queue.
func (q Queue) Ahead(e Entry) []Entry {
	if e.Ticket == 0 {
		return q.Entries
	}
	n, _ := slices.BinarySearchFunc(q.Entries, e, Entry.compare)
	return q.Entries[:n]
}

// Find returns holder's entry.
func (q Queue) Find(holder string) (Entry, bool) {
	if i := slices.IndexFunc(q.Entries, func(e Entry) bool { return e.Holder == holder }); i >= 0 {
		return q.Entries[i], true
	}
	return Entry{}, false
}

// Room returns the number of free slots. There are none if the annotations are nearly at their size limit.
func (q Queue) Room() int {
	if q.r.AnnotationRoom() < holdReserve {
		return 0
	}
	return Slots - len(q.Entries)
}

// Open reports whether the queue may be written to. Under another implementation's hold it may not: any
// write can fail that holder's next Update.
func (q Queue) Open() bool {
	return q.r.Exists && !q.r.Terminating && !q.r.IsName() && (q.r.Free() || q.r.Kind() != Foreign)
}

// FreeSlot returns preferred if that slot is free, and else the nth free one, where n is less than Room.
func (q Queue) FreeSlot(preferred, n int) int {
	var free []int
	for slot := range Slots {
		if !slices.ContainsFunc(q.Entries, func(e Entry) bool { return e.Slot == slot }) {
			free = append(free, slot)
		}
	}
	if slices.Contains(free, preferred) {
		return preferred
	}
	return free[n]
}

// Join writes e into its slot, which is free or has an older copy of e. Testing the slot keeps the cap exact.
func (q Queue) Join(e Entry) *Write {
	var anchor *Entry
	if n := len(q.Entries); n > 0 && !q.r.managers.queuePinned {
		anchor = &q.Entries[n-1] // The last in line will be there the longest.
	}
	p, key, text := q.r.stillOurs(anchor), entryKeys[e.Slot], e.String()
	if old, ok := q.r.Annotations[key]; ok {
		p = append(p, test(annotationPath(key), old))
	} else if len(q.r.Annotations) > 0 {
		p = append(p, test(annotationPath(key), null))
	}
	meta := Meta{Labels: map[string]string{queuedLabel: "true"}, Annotations: map[string]string{key: text}}
	return &Write{
		Patch: append(p, q.r.add(meta)...), Manager: queueManager,
		check: func(got Record) bool { return got.Annotations[key] == text },
	}
}

// Leave removes the entries of holder, who must have one. It fails if the first of them has gone, as it has
// if the Lease was handed to holder.
func (q Queue) Leave(holder string) *Write {
	first, _ := q.Find(holder)
	return &Write{Patch: append(q.r.stillOurs(&first), q.clear(holder, nil)...), Manager: queueManager}
}

// Clearing returns take, which starts holder's hold, made to remove holder's entries, those of the waiters
// that it passes, and malformed ones. Should it hit a waiter that is alive, that one joins again with its
// old ticket.
func (q Queue) Clearing(take *Write, holder string, passed []Entry) *Write {
	w := *take
	w.Patch = append(w.Patch, q.clear(holder, passed)...)
	for _, key := range q.junk[:min(len(q.junk), maxCleared)] {
		w.Patch = append(w.Patch, removeEntry(pathAnnotations, key)...)
	}
	return &w
}

func (q Queue) clear(holder string, passed []Entry) Patch {
	var p Patch
	for _, e := range q.Entries {
		if e.Holder == holder || slices.Contains(passed, e) {
			p = append(p, removeEntry(pathAnnotations, entryKeys[e.Slot])...)
		}
	}
	return p
}
