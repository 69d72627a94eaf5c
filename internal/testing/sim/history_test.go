package sim_test

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/anishathalye/porcupine"
)

type kind string

const (
	acquired  kind = "acquired"
	reentered kind = "re-entered"
	released  kind = "released"
	claimed   kind = "claimed"
	ended     kind = "ended"   // by loss, or a Claim's holder has stopped counting on it
	toldLost  kind = "ErrLost" // from a re-entry or a Release
	toldNone  kind = "ErrNotHeld"
	remark    kind = "-" // says nothing about the lock: a refusal may rest on a stale read
)

// grant is what a holder was given. A limit of zero is an exclusive hold.
type grant struct {
	limit, slot int
	token       int64 // zero for a Claim
}

// clash returns why g may not be held together with the others, or "".
func (g grant) clash(others []grant) string {
	for _, other := range others {
		switch {
		case g.limit == 0 && other.limit == 0:
			return "two holders at once"
		case g.limit == 0 || other.limit == 0:
			return "a reader beside a writer"
		case len(others) >= min(g.limit, other.limit):
			return "more shares than the limit"
		case g.slot == other.slot:
			return "two shares in one slot"
		}
	}
	if g.limit > 0 && g.slot >= g.limit {
		return "a slot that is not below its limit"
	}
	return ""
}

// step is a call and its outcome.
type step struct {
	grant
	actor, key  string
	kind        kind
	hold, depth int
	text        string
	at          time.Duration
}

// lock is the state of a fenced, reentrant lock with shares.
type lock struct {
	holds []counted // by id
	token int64     // the highest so far
}

type counted struct {
	grant
	id, count int
}

func (l lock) after(s step) (lock, bool) {
	i, held := slices.BinarySearchFunc(l.holds, s.hold, func(h counted, id int) int { return h.id - id })
	if s.kind == toldLost || s.kind == toldNone {
		return l, !held
	}
	next := lock{slices.Clone(l.holds), max(l.token, s.token)}
	if s.kind == acquired || s.kind == claimed {
		var others []grant
		for _, h := range l.holds {
			others = append(others, h.grant)
		}
		next.holds = slices.Insert(next.holds, i, counted{s.grant, s.hold, 1})
		return next, s.clash(others) == "" && (s.kind == claimed || s.token > l.token && s.depth == 1)
	}
	if !held {
		return l, false
	}
	h := &next.holds[i]
	h.count += map[kind]int{reentered: 1, released: -1, ended: -h.count}[s.kind]
	ok := s.kind == ended || s.depth == h.count && s.grant == h.grant
	if h.count == 0 {
		next.holds = slices.Delete(next.holds, i, i+1)
	}
	return next, ok
}

var model = porcupine.Model{
	Init: func() any { return lock{} },
	Step: func(state, input, _ any) (bool, any) {
		next, ok := state.(lock).after(input.(step))
		return ok, next
	},
	Equal: func(a, b any) bool {
		return a.(lock).token == b.(lock).token && slices.Equal(a.(lock).holds, b.(lock).holds)
	},
}

// history orders calls by a counter, since many share one instant of a bubble's time.
type history struct {
	start time.Time

	mu         sync.Mutex
	clock      int64
	ops        []porcupine.Operation
	inside     map[string][]insider // by key
	violations []string
}

type insider struct {
	grant
	going func() bool
}

func (h *history) tick() int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.clock++
	return h.clock
}

// record notes a call that began at the given tick, and has just returned.
func (h *history) record(began int64, s step) {
	returned := h.tick()
	h.mu.Lock()
	defer h.mu.Unlock()
	s.at = time.Since(h.start)
	h.ops = append(h.ops, porcupine.Operation{Input: s, Call: began, Return: returned})
}

// begin checks a new hold against those of its key that are still going, and returns an id for it. Holds with
// one token are one hold, which goroutines share through WithSharedCount.
func (h *history) begin(actor, key string, g grant, going func() bool) int {
	h.mu.Lock()
	h.inside[key] = slices.DeleteFunc(h.inside[key], func(other insider) bool { return !other.going() })
	var others []grant
	for _, other := range h.inside[key] {
		if g.token == 0 || other.token != g.token {
			others = append(others, other.grant)
		}
	}
	h.inside[key] = append(h.inside[key], insider{g, going})
	h.mu.Unlock()
	if clash := g.clash(others); clash != "" && going() {
		h.violate(clash + ", when " + actor + " entered " + key)
	}
	return int(h.tick())
}

func (h *history) violate(what string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.violations = append(h.violations, fmt.Sprintf("VIOLATION at %v: %s", time.Since(h.start), what))
}

func (h *history) checkLinearizable() {
	byKey := map[string][]porcupine.Operation{}
	for _, op := range h.ops {
		if s := op.Input.(step); s.kind != remark {
			byKey[s.key] = append(byKey[s.key], op)
		}
	}
	for key, ops := range byKey {
		if !porcupine.CheckOperations(model, ops) {
			h.violations = append(h.violations,
				"VIOLATION: the history of "+key+" is not that of a fenced reentrant lock")
		}
	}
}

func (h *history) String() string {
	slices.SortFunc(h.ops, func(a, b porcupine.Operation) int { return cmp.Compare(a.Return, b.Return) })
	lines := slices.Clone(h.violations)
	for _, op := range h.ops {
		s := op.Input.(step)
		if s.kind != remark {
			s.text = fmt.Sprintf("hold=%d %+v depth=%d %s", s.hold, s.grant, s.depth, s.text)
		}
		lines = append(lines, fmt.Sprintf("%8.3fs [%d,%d] %s %s %s %s",
			s.at.Seconds(), op.Call, op.Return, s.actor, s.key, s.kind, s.text))
	}
	return strings.Join(lines, "\n")
}
