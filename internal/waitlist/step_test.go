package waitlist

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/errs"
)

var clients [2]acquire.Lines

// parseSteps reads steps such as "b:0 a':64 !c:2". A prime is the second Client, and "!" a standing Claim.
func parseSteps(text string) (steps []*step) {
	for field := range strings.FieldsSeq(text) {
		field, standing := strings.CutPrefix(field, "!")
		name, limit, _ := strings.Cut(field, ":")
		req := &acquire.Request{Lines: &clients[strings.Count(name, "'")]}
		req.Lease.Key.Name = strings.TrimSuffix(name, "'")
		req.Limit, _ = strconv.Atoi(limit)
		steps = append(steps, &step{standing: standing, wants: []Want{{Request: req}}})
	}
	return steps
}

func TestCombine(t *testing.T) {
	for _, c := range []struct{ steps, distinct, want string }{
		{"b:0 a:0", "", "[a:0 b:0]"},
		{"a:64 b:2 a:0 b:3", "", "[a:0 b:2]"},
		{"!a:0 b:0 a:2", "", "[a:2 b:0]"},
		{"!a:0", "", "[]"},
		{"a:0 a':0", "", "[a:0]"},
		{"a:0 a':2", "a':2", "[a:0 a:2]"},
	} {
		var distinct []acquire.ID
		for _, s := range parseSteps(c.distinct) {
			distinct = append(distinct, s.wants[0].ID())
		}
		var got []string
		for _, w := range combine(parseSteps(c.steps), distinct) {
			got = append(got, fmt.Sprint(w.Lease.Key.Name, ":", w.Limit))
		}
		if fmt.Sprint(got) != c.want {
			t.Errorf("%s: got %v, want %s", c.steps, got, c.want)
		}
	}
}

func TestAGoalKeepsOneLeaseOutOfOrderAtMost(t *testing.T) {
	g := goal{wants: combine(parseSteps("a:0 b:0 c:0"), nil)}
	order := func() (names string) {
		for _, w := range g.wants {
			names += w.Lease.Key.Name
		}
		return names
	}
	// Each row goes on from the one before.
	for _, c := range []struct {
		busy             int
		restIsQuick      bool
		waiting, keeping string // the order before and after it has the busy Lease
	}{
		{2, true, "cab", "cab"},
		{2, true, "bac", "bac"},
		{2, false, "cab", "abc"},
		{1, true, "bac", "bac"},
		{1, true, "abc", "abc"},
	} {
		g.putFirst(c.busy, c.restIsQuick)
		waiting := order()
		g.gotFirst()
		if waiting != c.waiting || order() != c.keeping {
			t.Fatalf("%+v: got %s, then %s", c, waiting, order())
		}
	}
}

func TestOnlyRefusals(t *testing.T) {
	busy, boom := refusal{errs.ErrHeld}, errors.New("boom")
	for err, want := range map[error]bool{
		nil: false, errs.ErrHeld: false, boom: false, busy: true,
		fmt.Errorf("a: %w", busy): true, errors.Join(busy, busy): true,
		errors.Join(busy, boom): false, fmt.Errorf("%w: %w", boom, busy): false,
	} {
		if onlyRefusals(err) != want {
			t.Errorf("%v: want %v", err, want)
		}
	}
}

func TestARequestIsForgottenOnceItWantsNothing(t *testing.T) {
	var list List
	if err := list.Start(t.Context(), nil); err != nil {
		t.Fatal(err)
	}
	for how, remembered := range map[outcome]int{failed: 1, succeeded: 0, terminal: 0} {
		v := list.begin(reconcile.Request{})
		v.Ask(Try, parseSteps("a:0")[0].wants...).Served(false)
		v.end(how)
		if len(list.requests) != remembered {
			t.Errorf("after outcome %d it remembers %d requests", how, len(list.requests))
		}
	}
}
