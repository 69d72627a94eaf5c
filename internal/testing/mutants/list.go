package main

const (
	write    = "internal/record/write.go"
	expiry   = "internal/record/expiry.go"
	share    = "internal/record/share.go"
	visit    = "internal/waitlist/visit.go"
	ask      = "internal/waitlist/ask.go"
	request  = "internal/waitlist/request.go"
	batch    = "internal/acquire/batch.go"
	handOver = "internal/queue/handover.go"
)

// mutants has the mutants that each test of the simulation must catch.
var mutants = map[string][]mutant{
	"TestSimulation": ofTheProtocol, "TestControllers": ofTheWaitlist, "TestUnequalLatencies": ofFairness,
	"TestNestsBehindLongHolds": {
		{"a busy key always kept out of order", []edit{
			{"internal/waitlist/step.go", "g.onlyFirst = !restIsQuick", "g.onlyFirst = false"},
		}},
	},
	"TestWaitsBehindBatches": {
		{"a batch that never ends", []edit{
			{batch, "time.Now().Before(t.batchEnds) &&", "true &&"}, {batch, "time.Until(t.batchEnds))", "time.Hour)"},
		}},
	},
}

var ofFairness = []mutant{
	{"no allowance for a waiter that was overtaken", []edit{
		{"internal/queue/waiter.go", "\tif overtaken {", "\tif false {"},
	}},
}

var ofTheWaitlist = []mutant{
	{"a turn not kept for a second section", []edit{{visit, "if v.over || !wanted ||", "if true || !wanted ||"}}},
	{"steps never served together", []edit{{ask, "if a.laterHasTurn {", "if false {"}}},
	{"later steps forgotten at a refusal", []edit{
		{visit, "slices.Concat(v.asked, later)", "slices.Concat(v.asked, later[:0])"},
	}},
	{"a Claim's end not kept for a later step", []edit{{visit, "wanted = wanted && !v.over", "wanted = false"}}},
	{"a turn that never lapses", []edit{{request, "time.Until(deadline), func", "time.Hour, func"}}},
	{"All keeps its keys without limit", []edit{{request, "own.MaxKeep > 0 {", "false {"}}},
	{"a refusal resets the back-off", []edit{
		{"internal/waitlist/reconcile.go", "if failures == 0 {", "if failures >= 0 {"},
	}},
}

var ofTheProtocol = []mutant{
	// Conditional writes
	{"no test on takeover", []edit{{write, "tests := append(r.sameVersion(), notTerminating())", "tests := Patch{}"}}},
	{"no test on release", []edit{{write, "r.free(Patch{test(pathHolder, r.Holder())}, now)", "r.free(nil, now)"}}},
	{"no test on Unclaim", []edit{
		{write, "\t}\n\treturn r.free(r.sameVersion(), now)", "\t}\n\treturn r.free(nil, now)"},
	}},
	{"no test on ForceRelease", []edit{{write, "return r.free(tests, now)", "return r.free(tests[:0], now)"}}},
	{"an unconditional delete", []edit{
		{"internal/record/delete.go", "Delete: &pre,", "Delete: &metav1.Preconditions{},"},
	}},

	// The holder
	{"validity counted from the reply", []edit{
		{
			"internal/txn/txn.go", "v.Seen.After(before.Seen), sent",
			"v.Seen.After(before.Seen), sent.Add(time.Since(sent))",
		},
	}},
	{"no timer for loss", []edit{{"internal/session/session.go", "func() { _ = s.Err() }", "func() {}"}}},
	{"a count shared between goroutines", []edit{{"reentrant.go", "if !l.settings.sharedCount {", "if false {"}}},
	{"tokens from leaseTransitions", []edit{
		{
			"internal/record/record.go", "r.Revision(); ok {\n\t\treturn revision",
			"r.Revision(); !ok {\n\t\treturn revision",
		},
	}},
	{"dead waiters never passed", []edit{{"internal/queue/queue.go", "turn += w.graceFor(live)", "turn += time.Hour"}}},

	// What is stored
	{"a write counted for what was sent", []edit{{write, "return w.check == nil || w.check(reply)", "return true"}}},
	{"the spec's duration believed", []edit{
		{"internal/record/holding.go", "t.Reason, duration(t.TTL),", "t.Reason, 0,"},
	}},
	{"a terminating Lease granted", []edit{
		{"internal/record/record.go", "lease.DeletionTimestamp != nil", "false"},
		{"internal/record/patch.go", "test(pathDeleted, null)", `test("/metadata/generateName", null)`},
	}},
	{"our duration left to the next writer", []edit{
		{write, "set(pathDuration, null), ", ""},
		{"internal/record/holding.go", "if r.inheritedDuration() {", "if false {"},
	}},

	// Whose word counts
	{"a proxy's 404 believed", []edit{{
		"internal/store/errors.go", "\treturn Transient\n}\n\nfunc classifyPlain",
		"\treturn Race\n}\n\nfunc classifyPlain",
	}}},
	{"a proxy's clock believed", []edit{
		{
			"internal/store/clock.go", "if earliest.Before(now.Earliest) {",
			"now.Checked, now.Disputed = true, false\n\tif true {",
		},
	}},
	{"the local clock believed", []edit{{"internal/txn/txn.go", "w.ByWallClock && !r.Now.Checked", "false"}}},
	{"one server's clock believed", []edit{{expiry, "r.specTime().Add(h.clockAhead)", "r.specTime()"}}},

	// Names
	{"a rename that does not lock the new name", []edit{{
		"internal/names/rename.go", "locked, err := r.to.lock(ctx, r.owner)\n\tif err != nil {",
		"locked, err := r.to.Lease.Read(ctx)\n\tif err != nil {",
	}}},
	{"a name freed by force, and pruned", []edit{
		{"internal/record/name.go", `if !strings.HasPrefix(r.Key.Name, "n-") ||`, "if true ||"},
	}},

	// Hand-over
	{"validity counted from the event", []edit{
		{
			handOver, "\tlater, known := r.Follows(w.joinReply)",
			"\tw.joinSent = r.Now.Local\n\tlater, known := r.Follows(w.joinReply)",
		},
	}},
	{"a hand-over that does not test the entry", []edit{{
		"internal/record/handover.go", "tests := Patch{test(annotationPath(entryKeys[to.Slot]), to.text)}",
		"tests := Patch{}",
	}}},
	{"a stale event taken as a grant", []edit{
		{handOver, "known && later &&", "known && (later || true) &&"},
		{"internal/acquire/wait.go", "if follows {", "if follows || true {"},
	}},

	// Batches
	{"a batch that outlives its validity", []edit{{
		"internal/session/stay.go",
		"\t\ts.stay = nil\n", "\t\ts.stay, s.last.Sent = nil, time.Now().Add(time.Minute)\n",
	}}},
	{"a token used twice in a batch", []edit{{batch, "!t.Batched() || t.tokenSpent ||", "!t.Batched() ||"}}},

	// Shares
	{"one share more than the limit", []edit{
		{share, "len(limits) <= slices.Min(limits)", "len(limits) <= slices.Min(limits)*3/2"},
	}},
	{"the limit of the newest share alone", []edit{
		{expiry, "append(limits, h.Limit)", "append(limits, min(h.Limit*MaxLimit, MaxLimit))"},
	}},
	{"admission that does not test the members", []edit{
		{share, "return append(r.sameGroup(), test(pathTransitions, r.Spec.LeaseTransitions))", "return r.sameGroup()"},
	}},
	{"a slot chosen by counting", []edit{{share, "slot < len(live) && live[slot].Slot == slot", "slot < len(live)"}}},
	{"a writer that does not wait for readers", []edit{
		{
			expiry, "\tlimits, wait := slices.Clone(limits)",
			"\tif r.Shared() && limits[0] == Exclusive {\n\t\treturn 0\n\t}\n\tlimits, wait := slices.Clone(limits)",
		},
	}},
}
