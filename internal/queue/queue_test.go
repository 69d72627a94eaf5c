package queue_test

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/leaselock/leaselock/internal/queue"
	"github.com/leaselock/leaselock/internal/record"
)

const (
	ms  = time.Millisecond
	ttl = 15 * time.Second
)

var now = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// state describes a Lease that has been as it is for age.
type state struct {
	holder   string
	shares   []int    // their limits
	entries  []string // "<holder> <limit> <age> [<allowance>]", or a holder alone for format 1
	age      time.Duration
	revision int
}

func (s state) reading() record.Reading {
	at, notes := &metav1.MicroTime{Time: now.Add(-s.age)}, map[string]string{}
	lease := &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{UID: "1", ResourceVersion: strconv.Itoa(s.revision), Annotations: notes},
	}
	for slot, limit := range s.shares {
		s.holder = "leaselock-shares_g0"
		notes[fmt.Sprintf("leaselock/share-%02d", slot)] = fmt.Sprintf(
			`{"kind":"claim","holder":"s","limit":%d,"ttl":3600,"acquired":1,"renewed":%d}`, limit, now.UnixMicro())
	}
	if s.holder != "" {
		notes["leaselock/hold"] = "lock:" + s.holder
		lease.Spec = coordinationv1.LeaseSpec{
			HolderIdentity: &s.holder, LeaseDurationSeconds: ptr.To[int32](15), AcquireTime: at, RenewTime: at,
		}
	}
	for slot, entry := range s.entries {
		text := fmt.Sprint(now.UnixMicro()+int64(slot), " ", entry)
		if f := strings.Fields(entry); len(f) >= 3 {
			age, _ := time.ParseDuration(f[2])
			text = fmt.Sprint(now.UnixMicro()+int64(slot), " ", f[0], " ", now.Add(-age).UnixMicro(), " 15 ", f[1])
			text = strings.Join(append([]string{text}, f[3:]...), " ")
		}
		notes[fmt.Sprintf("leaselock/queue-%02d", slot)] = text
	}
	r := record.Parse(lease)
	return record.Reading{Record: r, Seen: record.Sight(r, at.Time), Now: record.LocalNow(now), Skew: time.Hour}
}

func hold(limit int) record.Hold {
	return record.Hold{Kind: record.Lock, Holder: "me_1", TTL: ttl, Limit: limit}
}

func describe(step queue.Step) string {
	if step.Action == queue.Take {
		return "take"
	}
	return fmt.Sprint(map[queue.Action]string{queue.Wait: "wait", queue.Join: "join"}[step.Action], " ", step.Wake,
		" for ", step.Blocker.Name)
}

func TestANewcomersStep(t *testing.T) {
	full := make([]string, record.Slots)
	for i := range full {
		full[i] = "w_1"
	}
	for _, c := range []struct {
		name         string
		state        state
		limit, races int
		patience     time.Duration
		want         string
	}{
		{name: "free", want: "take"},
		{name: "free, but it keeps losing races", races: 2, want: "join 0s for "},
		{name: "held", state: state{holder: "a_1", age: time.Second}, want: "join 14s for a"},
		{
			name: "held, with two ahead", state: state{holder: "a_1", entries: []string{"w_1", "w_2"}},
			want: "join 16.05s for a",
		},
		{
			name: "left to the first in line", state: state{entries: []string{"w_1"}, age: 300 * ms},
			want: "join 500ms for w",
		},
		{
			name: "the first in line has missed its turn", state: state{entries: []string{"w_1"}, age: 800 * ms},
			want: "take",
		},
		{
			name: "impatience skips only the later steps", state: state{entries: full[:9]}, patience: ms,
			want: "join 800ms for w",
		},
		{name: "a full queue", state: state{entries: full}, want: "wait 8.55s for w"},
		{
			name:  "a reader enters after the readers in line",
			state: state{entries: []string{"w_1 64 0s", "w_2 64 0s"}}, limit: 64, want: "join 1.05s for w",
		},
		{
			name:  "a reader behind a writer",
			state: state{shares: []int{64}, entries: []string{"w_1 0 1s"}, age: time.Minute}, limit: 64,
			want: "join 14s for w",
		},
		{
			name:  "a reader behind a dead writer",
			state: state{shares: []int{64}, entries: []string{"w_1 0 16s"}, age: time.Minute}, limit: 64, want: "take",
		},
		{
			name:  "a writer that has had no time to refresh",
			state: state{shares: []int{64}, entries: []string{"w_1 0 1h"}}, limit: 64, want: "join 15s for w",
		},
		{
			name: "a permit for each, in order", state: state{shares: []int{3}, entries: []string{"w_1 3 0s"}},
			limit: 3, want: "join 800ms for w",
		},
		{
			name: "the last permit is left to the first", state: state{shares: []int{2}, entries: []string{"w_1 2 0s"}},
			limit: 2, want: "join 800ms for w",
		},
	} {
		w := queue.Waiter{Hold: hold(c.limit), Arrived: now, Patience: record.Forever}
		if c.patience > 0 {
			w.Patience = c.patience
		}
		if _, step, err := w.Next(c.state.reading(), queue.Load{Races: c.races}, 0); err != nil ||
			describe(step) != c.want {
			t.Errorf("%s: got %q and %v, want %q", c.name, describe(step), err, c.want)
		}
	}
}

func TestANewcomerSparesASwampedServer(t *testing.T) {
	held := state{holder: "a_1"}
	for _, c := range []struct {
		name  string
		state state
		races int
		reads []time.Duration
		want  string
	}{
		{"a quick read", held, 0, []time.Duration{300 * ms}, "join"},
		{"a slow read, then a quick one", held, 0, []time.Duration{time.Second, ms}, "outside join"},
		{
			"a server that is always slow",
			held, 0, []time.Duration{time.Second, time.Second, time.Second}, "outside outside join",
		},
		{
			"it keeps losing races there",
			held, 1, []time.Duration{400 * ms, 400 * ms, 400 * ms}, "outside outside outside",
		},
		{"nobody else wants the Lease", state{}, 0, []time.Duration{time.Second}, "take"},
		{"it has lost a race for a free Lease", state{}, 1, []time.Duration{time.Second}, "outside"},
		{
			"it has lost too many, between its pauses",
			state{}, 1, []time.Duration{time.Second, time.Second, ms}, "outside outside join",
		},
		{
			"it is in line already", state{holder: "a_1", entries: []string{hold(0).Holder}}, 1,
			[]time.Duration{time.Second}, "wait",
		},
	} {
		w := queue.Waiter{Hold: hold(0), Arrived: now, Patience: record.Forever}
		var got []string
		for _, took := range c.reads {
			next, step, err := w.Next(c.state.reading(), queue.Load{Races: c.races, ReadTook: took}, 0)
			if err != nil {
				t.Fatalf("%s: %v", c.name, err)
			}
			action, _, _ := strings.Cut(describe(step), " ")
			if step.Outside && step.Write == nil {
				action = "outside"
			}
			w, got = next, append(got, action)
		}
		if got := strings.Join(got, " "); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

func TestTheSlowerTheServerTheFewerSlotsACrowdAimsAt(t *testing.T) {
	for took, want := range map[time.Duration]struct{ lowest, highest int }{
		0: {1, 31}, 100 * ms: {1, 31}, 125 * ms: {0, 3}, 300 * ms: {0, 0},
	} {
		picked := map[int]bool{}
		for pick := range 100 {
			w := queue.Waiter{Hold: hold(0), Arrived: now, Patience: record.Forever, Slot: -1}
			w, _, err := w.Next(state{holder: "a_1"}.reading(), queue.Load{ReadTook: took}, pick)
			if err != nil {
				t.Fatal(err)
			}
			picked[w.Slot] = true
		}
		got := slices.Sorted(maps.Keys(picked))
		if got[0] != want.lowest || got[len(got)-1] != want.highest || len(got) != want.highest-want.lowest+1 {
			t.Errorf("after a read of %v they pick from the slots %v, want %d to %d",
				took, got, want.lowest, want.highest)
		}
	}
}

func TestTry(t *testing.T) {
	for _, c := range []struct {
		name   string
		state  state
		limit  int
		inTurn bool
		want   queue.Action
	}{
		{"it ignores the queue", state{entries: []string{"w_1"}}, 0, false, queue.Take},
		{"unless told not to", state{entries: []string{"w_1"}}, 0, true, queue.Wait},
		{"a share leaves a free Lease to a writer", state{entries: []string{"w_1 0 14s"}}, 64, false, queue.Wait},
		{"also to one of format 1", state{entries: []string{"w_1"}}, 64, false, queue.Wait},
		{
			"but not to one that has missed its turn",
			state{entries: []string{"w_1 0 14s"}, age: 800 * ms}, 64, false, queue.Take,
		},
		{"an old entry counts too, on a free Lease", state{entries: []string{"w_1 0 1h"}}, 64, false, queue.Wait},
		{
			"no try goes ahead of a waiter that has been overtaken",
			state{entries: []string{"w_1 0 0s 800"}}, 0, false, queue.Wait,
		},
		{"that has its allowance too", state{entries: []string{"w_1 0 0s 800"}, age: 1599 * ms}, 0, false, queue.Wait},
		{"and no more", state{entries: []string{"w_1 0 0s 800"}, age: 1600 * ms}, 0, false, queue.Take},
		{"it goes in beside waiters that fit", state{entries: []string{"w_1 2 0s"}}, 2, false, queue.Take},
		{
			"it does not join shares that a writer waits for",
			state{shares: []int{64}, entries: []string{"w_1 0 0s"}}, 64, false, queue.Wait,
		},
	} {
		if step, err := queue.Try(c.state.reading(), hold(c.limit), c.inTurn); err != nil || step.Action != c.want {
			t.Errorf("%s: got %q and %v", c.name, describe(step), err)
		}
	}
}

func TestWhomAReleaseNames(t *testing.T) {
	local := &record.Hold{Kind: record.Lock, Holder: "local_1", TTL: ttl}
	for _, c := range []struct {
		entries []string
		local   *record.Hold
		want    string
	}{
		{nil, nil, "null"},
		{nil, local, `"local_1"`},
		{[]string{"w_1 0 999ms", "w_2 0 0s"}, local, `"w_1"`},
		{[]string{"w_1 0 1s", "w_2 0 0s"}, local, "null"},
		{[]string{"w_1 0 -1h"}, nil, "null"},
		{[]string{"w_1", "w_2 0 0s"}, local, "null"},
		{[]string{"w_1 64 0s"}, nil, "null"},
		{[]string{"me_1 0 0s"}, nil, "null"},
	} {
		r := state{holder: "me_1", entries: c.entries}.reading()
		patch := string(queue.Release(r, r.Holdings[0], c.local).Patch.JSON())
		if !strings.Contains(patch, `"add","path":"/spec/holderIdentity","value":`+c.want) {
			t.Errorf("with %q and %v the release does not name %s: %s", c.entries, c.local, c.want, patch)
		}
	}
}

func TestWhatProvesAHandOver(t *testing.T) {
	joinReply := state{holder: "a_1", revision: 10}.reading().Record
	for _, c := range []struct {
		name    string
		news    state
		sentAgo time.Duration
		ttl     time.Duration
		want    bool
	}{
		{"a later grant", state{holder: "me_1", revision: 11}, 500 * ms, ttl, true},
		{"another's grant", state{holder: "b_1", revision: 11}, 500 * ms, ttl, false},
		{"a grant from before the join", state{holder: "me_1", revision: 9}, 500 * ms, ttl, false},
		{"too little time left", state{holder: "me_1", revision: 11}, 4 * time.Second, ttl, false},
		{"less than its TTL", state{holder: "me_1", revision: 11}, 500 * ms, time.Minute, false},
	} {
		w := queue.Waiter{Hold: hold(0)}
		w.Hold.TTL = c.ttl
		if _, ok := w.Handed(c.news.reading()); ok {
			t.Errorf("%s: a waiter that never joined takes it for a grant", c.name)
		}
		if from, ok := w.Joined(joinReply, now.Add(-c.sentAgo)).Handed(c.news.reading()); ok != c.want ||
			now.Sub(from) != c.sentAgo {
			t.Errorf("%s: got %v, valid from %v ago; want %v, from %v ago",
				c.name, ok, now.Sub(from), c.want, c.sentAgo)
		}
	}
}
