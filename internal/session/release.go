package session

import (
	"context"
	"errors"
	"time"

	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/queue"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

const (
	minReleaseTime = 3 * time.Second
	maxReleaseTime = 30 * time.Second

	slowRelease    = 500 * time.Millisecond
	spreadPerShare = 60 * time.Millisecond

	// After this many lost races a release stops trying to hand over, and then to tidy the metadata.
	racesToHandOver = 2
	racesToTidy     = 3
)

// An Ending is what a release must know of the Client's callers.
type Ending struct {
	// Next, if not nil, is the hold that the next of them waits for. The release may hand it the Lease.
	Next *record.Hold
	// OthersWait keeps the Lease from being deleted, whatever the Config says.
	OthersWait bool
	// Told is the dead holder that code inside has been told of, if any.
	Told string
}

// Release takes the hold off the Lease, after Stop. It returns ErrTaken if the hold was not there.
func (s *Session) Release(ctx context.Context, end Ending) (txn.Result, error) {
	limit := min(max(s.cfg.Hold.Validity(), minReleaseTime), maxReleaseTime)
	ctx, cancel := context.WithTimeout(quiet(context.WithoutCancel(ctx)), limit)
	defer cancel()
	s.mu.Lock()
	last, lost := s.last, !errors.Is(s.ended, ErrStopped)
	s.mu.Unlock()

	policy := txn.Policy{
		Timeout: min(limit, txn.RequestTimeout), Persistent: true, Urgent: true,
		Hedge: func() time.Duration { return min(limit/6, maxHedge) },
	}
	r := releaser{hold: s.cfg.Hold, last: last.Record, local: end.Next, told: end.Told, handOver: !lost}
	res, err := s.runRelease(ctx, policy, s.cfg.Lease.Newest(last), &r)
	if err != nil && end.Next != nil && !errors.Is(err, ErrTaken) && ctx.Err() == nil {
		// It may be the successor's metadata that the server refuses.
		r = releaser{hold: s.cfg.Hold, last: last.Record, told: end.Told, unsure: res.Unsure}
		res, err = s.cfg.Lease.Run(ctx, policy, res.Hint(), r.decide)
		res.Unsure = res.Unsure || r.unsure
	}
	if err != nil {
		s.cfg.Lease.Memory.Orphan(s.cfg.Hold.Holder)
		return res, err
	}
	if s.cfg.Hold.Limit != record.Exclusive {
		res.View = s.cfg.Lease.Settle(ctx, res.View)
	}
	if s.cfg.DeleteOnRelease && !end.OthersWait {
		err = s.cfg.Lease.DeleteIfUnused(ctx, res.View)
	}
	return res, err
}

// runRelease runs a release. Beside other shares, one that is slow steps aside once, for a random time.
//
// The server starts a patch over whenever another lands first, so n releases at once cost it n² tries. Without
// this rule, 64 of them on a server with 2 cores do not all land within their time limit.
func (s *Session) runRelease(ctx context.Context, policy txn.Policy, from txn.View, r *releaser) (txn.Result, error) {
	if others := len(from.Holdings) - 1; others > 0 {
		brief, cancel := context.WithTimeout(ctx, slowRelease)
		defer cancel()
		res, err := s.cfg.Lease.Run(brief, policy, from, r.decide)
		if err == nil || brief.Err() == nil {
			return res, err
		}
		r.unsure, from = res.Unsure, res.Hint()
		txn.Sleep(ctx, chance.From(ctx).UpTo(time.Duration(others)*spreadPerShare))
	}
	return s.cfg.Lease.Run(ctx, policy, from, r.decide)
}

// A releaser decides the writes of one release. Its last resort tests only the holder, so if that fails the
// hold is off the Lease, whatever a read shows.
type releaser struct {
	hold     record.Hold
	last     record.Record // the reply to the hold's last write
	local    *record.Hold
	told     string
	handOver bool
	unsure   bool // an earlier Run may have released it

	provedAt int // the count of races that shows that the last resort has failed; zero until that is tried
}

func (r *releaser) decide(v txn.View, facts txn.Facts) (*record.Write, error) {
	own, held := v.Find(r.hold)
	current, _ := v.Follows(r.last)
	exclusive := r.hold.Limit == record.Exclusive
	switch {
	case r.provedAt > 0 && facts.Races >= r.provedAt:
	case held && r.handOver && facts.Races < racesToHandOver:
		return v.Telling(queue.Release(v.Reading, own, r.local), r.told), nil
	case held && (facts.Races < racesToTidy || !exclusive):
		return v.Telling(v.Release(own, record.Lock, v.Now), r.told), nil
	case exclusive && (held || !current):
		r.provedAt = facts.Races + 1
		return r.last.ReleaseSpec(), nil
	}
	if facts.Unsure || r.unsure {
		return nil, nil // An earlier attempt landed, and its reply was lost.
	}
	return nil, ErrTaken
}
