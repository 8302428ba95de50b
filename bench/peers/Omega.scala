// Drives Google's Omega simulator with our workloads W1 and W2 and prints one JSON line a run; see omega.py.
// Each argument is one run, written as comma-separated key=value pairs.

import ClusterSchedulingSimulation._
import java.io.OutputStream
import java.util.SplittableRandom

object Omega {
  val BatchThink = 0.1
  val TaskThink = 0.005
  val AllocatorThink = 0.001

  /** Jobs whose gaps, sizes and durations are exponential with the given means. */
  def generate(name: String, random: SplittableRandom, end: Double, gap: Double, tasks: Double, duration: Double) = {
    def draw(mean: Double) = -mean * math.log(1 - random.nextDouble())
    val workload = new Workload(name)
    for ((at, id) <- Iterator.iterate(draw(gap))(_ + draw(gap)).takeWhile(_ < end).zipWithIndex)
      workload.addJob(Job(id, at, math.ceil(draw(tasks)).toInt.max(1), draw(duration), name, 1.0, 2.0))
    workload
  }

  def build(arg: Map[String, String], workloads: Seq[Workload], random: SplittableRandom): ClusterSimulator = {
    val arch = arg("arch")
    val serviceThink = arg("service_think").toDouble
    val perJob = Map("batch" -> (if (arch == "single-path") serviceThink else BatchThink), "service" -> serviceThink)
    val perTask = Map("batch" -> TaskThink, "service" -> TaskThink)
    val routes: Map[String, Seq[String]] =
      if (arch.endsWith("-path")) Map("batch" -> Seq("only"), "service" -> Seq("only"))
      else Map("batch" -> (1 to arg("batch_schedulers").toInt).map("batch" + _), "service" -> Seq("service"))
    // Left alone, the simulator gives all its schedulers one seed, and so the same stream of machine draws.
    def schedulers[S](make: String => S): Map[String, S] = {
      Seed.set(random.nextLong())
      routes.values.flatten.toSeq.distinct.map { name =>
        if (arg("streams") == "separate") Seed.set(random.nextLong())
        name -> make(name)
      }.toMap
    }
    val detection = if (arg("detection") == "coarse") "sequence-numbers" else "resource-fit"
    val cell = new CellState(1000, 4.0, 16.0, detection, arg("commit"))
    arch match {
      case "omega" =>
        new OmegaSimulator(cell, schedulers(new OmegaScheduler(_, perJob, perTask)), routes, workloads, Nil)
      case "mesos" =>
        val frameworks = schedulers(new MesosScheduler(_, perJob, perTask, true))
        new MesosSimulator(cell, frameworks, routes, workloads, Nil, new MesosAllocator(AllocatorThink))
      case "single-path" | "multi-path" =>
        new ClusterSimulator(cell, schedulers(new MonolithicScheduler(_, perJob, perTask)), routes, workloads, Nil)
    }
  }

  def json(fields: (String, Any)*) = fields.map { case (key, value) => s""""$key": $value""" }.mkString("{", ", ", "}")

  /** Transactions are summed over the workload's schedulers, and busyness is their mean. */
  def report(sim: ClusterSimulator, workload: Workload, end: Double): String = {
    val own = sim.workloadToSchedulerMap(workload.name).map(sim.schedulers)
    val succeeded = own.map(_.numSuccessfulTransactions).sum
    json(
      "conflict_fraction" -> (if (succeeded == 0) 0.0 else own.map(_.numFailedTransactions).sum.toDouble / succeeded),
      "busyness" -> (workload.totalJobUsefulThinkTimes + workload.totalJobWastedThinkTimes) / end / own.size,
      "wait_s" -> workload.avgJobQueueTimeTillFirstScheduled)
  }

  def run(arg: Map[String, String]): String = {
    val random = new SplittableRandom(arg("seed").toLong)
    val load = arg("load").toDouble
    val (end, gap, duration) = if (arg("workload") == "w1") (21600.0, 1.0, 100.0) else (3600.0, 0.125, 12.5)
    val workloads = Seq(
      generate("batch", random.split(), end, gap / load, 20, duration),
      generate("service", random.split(), end, 20 / load, 10, 1500))
    val start = System.nanoTime()
    val sim = build(arg, workloads, random)
    sim.run(Some(end))
    val wall = (System.nanoTime() - start) / 1e9
    val jobs = workloads.flatMap(_.getJobs)
    json(workloads.map(workload => workload.name -> report(sim, workload, end)) ++ Seq[(String, Any)](
      "jobs" -> jobs.size,
      "tasks" -> jobs.map(_.numTasks).sum,
      "unplaced_tasks" -> jobs.map(_.unscheduledTasks).sum,
      "abandoned_jobs" -> sim.schedulers.values.map(_.numJobsTimedOutScheduling).sum,
      "cpu_use" -> sim.avgCpuUtilization / sim.cellState.totalCpus,
      "wall_s" -> wall): _*)
  }

  def main(runs: Array[String]): Unit = for (text <- runs) {
    val arg = text.split(",").map(_.split("=")).map(pair => pair(0) -> pair(1)).toMap
    // The simulator prints its progress even with logging off.
    println(Console.withOut(new OutputStream { def write(byte: Int): Unit = () })(run(arg)))
  }
}
