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
	remark    kind = "-" // says nothing about the mutex: a refusal may rest on a stale read
)

// step is a call and its outcome.
type step struct {
	actor, key string
	kind       kind
	hold       int
	token      int64
	depth      int
	text       string
	at         time.Duration
}

// mutex is the state of a fenced reentrant mutex.
type mutex struct {
	hold, count int
	token       int64
}

func (m mutex) after(s step) (mutex, bool) {
	switch s.kind {
	case acquired:
		return mutex{s.hold, 1, s.token}, m.hold == 0 && s.token > m.token && s.depth == 1
	case claimed:
		return mutex{s.hold, 1, m.token}, m.hold == 0
	case reentered:
		return mutex{m.hold, m.count + 1, m.token}, m.hold == s.hold && s.token == m.token && s.depth == m.count+1
	case released:
		if m.count > 1 {
			return mutex{m.hold, m.count - 1, m.token}, m.hold == s.hold && s.depth == m.count-1
		}
		return mutex{token: m.token}, m.hold == s.hold && s.depth == 0
	case ended:
		return mutex{token: m.token}, m.hold == s.hold
	}
	return m, m.hold != s.hold
}

var model = porcupine.Model{
	Init: func() any { return mutex{} },
	Step: func(state, input, _ any) (bool, any) {
		next, ok := state.(mutex).after(input.(step))
		return ok, next
	},
}

// history orders calls by a counter, since many share one instant of a bubble's time.
type history struct {
	start time.Time

	mu         sync.Mutex
	clock      int64
	ops        []porcupine.Operation
	inside     map[string][]func() bool // by key: whether each hold so far is still going
	violations []string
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

// begin checks that every earlier hold of key has ended, and returns an id for the new one.
func (h *history) begin(actor, key string, going func() bool) int {
	h.mu.Lock()
	h.inside[key] = slices.DeleteFunc(h.inside[key], func(going func() bool) bool { return !going() })
	company := len(h.inside[key]) > 0
	h.inside[key] = append(h.inside[key], going)
	h.mu.Unlock()
	if company {
		h.violate(actor + " began a hold of " + key + " before the last one had ended")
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
			h.violations = append(h.violations, "VIOLATION: the history of "+key+" is not that of a fenced reentrant mutex")
		}
	}
}

func (h *history) String() string {
	slices.SortFunc(h.ops, func(a, b porcupine.Operation) int { return cmp.Compare(a.Return, b.Return) })
	lines := slices.Clone(h.violations)
	for _, op := range h.ops {
		s := op.Input.(step)
		if s.kind != remark {
			s.text = fmt.Sprintf("hold=%d token=%d depth=%d %s", s.hold, s.token, s.depth, s.text)
		}
		lines = append(lines, fmt.Sprintf("%8.3fs [%d,%d] %s %s %s %s", s.at.Seconds(), op.Call, op.Return, s.actor, s.key, s.kind, s.text))
	}
	return strings.Join(lines, "\n")
}
